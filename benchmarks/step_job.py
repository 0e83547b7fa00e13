"""The job that step.py times. It trains for as many steps as each line of its input says."""

import contextlib
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn

HEAD = 64


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Attention(nn.Module):
    """With rotary positions, and four query heads for each key."""

    def __init__(self, width, length):
        super().__init__()
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // 4, bias=False) for _ in range(2))
        angles = torch.arange(length)[:, None] / 1e4 ** torch.linspace(0, 1, HEAD // 2).repeat(2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x):
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(
            self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True
        )
        return self.o(mixed.transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.act, self.down = nn.SiLU(), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class LlamaBlock(nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.attention, self.mlp = Attention(width, length), GatedMlp(width)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, blocks, norm, width, vocabulary):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(vocabulary, width), nn.Sequential(*blocks)
        self.norm, self.head = norm, nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def small():
    model = Transformer([Block(384) for _ in range(4)], nn.LayerNorm(384), 384, 8192)
    return model, torch.randint(8192, (8, 129))


def llama(layers, width, sequences):
    blocks = [LlamaBlock(width, 2048) for _ in range(layers)]
    model = Transformer(blocks, nn.RMSNorm(width, 1e-5), width, 32000)
    return model.bfloat16(), torch.randint(32000, (sequences, 2049))


SIZES = {"small": small, "125m": lambda: llama(12, 768, 16), "1b": lambda: llama(16, 2048, 8)}


def refuse_nan(_module, _inputs, output):
    assert not output.isnan().any()


def shard(model, device, stack):
    from torch.distributed.fsdp import fully_shard

    store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store, rank=0, world_size=1)
    stack.callback(torch.distributed.destroy_process_group)
    for module in (*model.blocks, model):
        fully_shard(module)


def as_cuda_graph(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph):
        loss = step()

    def replay():
        graph.replay()
        return loss

    return replay


def make_step(device, size, mode, way, stack):
    torch.manual_seed(0)
    with torch.device(device):
        model, tokens = SIZES[size]()
    print(sum(map(torch.numel, model.parameters())), flush=True)
    inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()
    for module in model.modules() if way == "hooks" else ():
        module.register_forward_hook(refuse_nan)
    for block in model.blocks if mode == "blocks" else ():
        block.compile()
    if mode == "fsdp2":
        shard(model, device, stack)
    if mode in ("compiled", "reduce_overhead"):
        model = torch.compile(model, mode=None if mode == "compiled" else "reduce-overhead")
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=1e-5, fused=device == "cuda" or None, capturable=mode == "graphed"
    )

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return as_cuda_graph(step) if mode == "graphed" else step


def main(device, size, mode, way):
    torch.autograd.set_detect_anomaly(way == "detect_anomaly")
    with contextlib.ExitStack() as stack:
        step = make_step(device, size, mode, way, stack)
        for steps in sys.stdin:
            started = time.perf_counter()
            for _ in range(int(steps)):
                loss = step()
            assert loss.isfinite().item()
            seconds = time.perf_counter() - started
            print(seconds, torch.cuda.max_memory_allocated() if device == "cuda" else 0, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
