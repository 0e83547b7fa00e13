"""What watching costs a training step, beside `detect_anomaly` and plain hooks.

A round starts the same job twice, as fresh processes: plain, and in one of the ways. The two take
turns, a few steps at a time, so that a machine whose speed drifts slows both alike. A way's figure
is the median of its rounds' ratios of wall time, over all steps after the first two.

The daemon is a real one on this machine. The profiler's windows go by the clock, so a job that
runs half of the time pays for twice its share of them.

    python benchmarks/step.py [--device cuda] [--size large] [--rounds 5] [--ways run deep]
"""

import argparse
import contextlib
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn

WAYS = ("run", "hooks", "detect_anomaly", "deep")
# Layers, width, vocabulary, batch and length.
SIZES = {"small": (4, 384, 8192, 8, 128), "large": (12, 2048, 32768, 16, 2048)}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, layers, width, vocabulary):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def refuse_nan(_module, _inputs, output):
    assert not output.isnan().any()


def job(options):
    *shape, batch, length = SIZES[options.size]
    is_gpu = options.device == "cuda"
    torch.manual_seed(0)
    with torch.device(options.device):
        model, tokens = Transformer(*shape), torch.randint(shape[2], (batch, length + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=is_gpu or None)
    if options.job == "hooks":
        for module in model.modules():
            module.register_forward_hook(refuse_nan)
    torch.autograd.set_detect_anomaly(options.job == "detect_anomaly")
    print(sum(map(torch.numel, model.parameters())), flush=True)
    for steps in sys.stdin:
        started = time.perf_counter()
        for _ in range(int(steps)):
            optimizer.zero_grad()
            with torch.autocast(options.device, torch.bfloat16, enabled=is_gpu):
                loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            optimizer.step()
        loss.item()
        print(time.perf_counter() - started, flush=True)


@contextlib.contextmanager
def daemon():
    with tempfile.TemporaryDirectory() as folder:
        addresses = ["--listen", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0"]
        command = [sys.executable, "-m", "finitewatch", "serve", "--data-dir", folder, *addresses]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield re.search(r"taking records on (\S+),", process.stderr.readline())[1]
            finally:
                process.terminate()


def start(way, endpoint, log):
    run = [sys.executable, "-m", "finitewatch", "run", "--to", endpoint]
    prefix = {"run": [*run, "--"], "deep": [*run, "--deep", "--"]}.get(way, [])
    command = [*prefix, sys.executable, *sys.argv, "--job", way]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)


def take_steps(process, steps):
    print(steps, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def one_round(ways, options, endpoint, chance):
    """Seconds a step for each way, and the number of parameters."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        jobs = {way: stack.enter_context(start(way, endpoint, log)) for way in ways}
        seconds = dict.fromkeys(ways, 0.0)
        try:
            for process in jobs.values():
                parameters = int(process.stdout.readline())
                take_steps(process, 2)
            for _ in range(options.turns):
                for way in chance.sample(ways, len(ways)):
                    seconds[way] += take_steps(jobs[way], options.steps)
        finally:
            log.seek(0)
            if re.search("is off|cannot watch|plain PyTorch|Traceback", text := log.read()):
                sys.exit(text)
    return {
        way: total / options.turns / options.steps for way, total in seconds.items()
    }, parameters


def compare(options):
    chance, rounds = random.Random(0), {way: [] for way in options.ways}
    with daemon() as endpoint:
        for way in options.ways * options.rounds:
            seconds, parameters = one_round(["plain", way], options, endpoint, chance)
            rounds[way].append(seconds)
    plain = statistics.median(each["plain"] for its in rounds.values() for each in its)
    print(f"{parameters / 1e6:.1f}M parameters on {options.device}: {plain * 1e3:.1f} ms a step")
    for way, its in rounds.items():
        ratios = sorted(each[way] / each["plain"] for each in its)
        print(f"{way:15}{statistics.median(ratios):6.3f}x  ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=12, help="of each way in a round")
    parser.add_argument("--steps", type=int, default=2, help="in a turn")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS[:3])
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (job if arguments.job else compare)(arguments)
