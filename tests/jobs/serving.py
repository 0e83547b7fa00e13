"""Processes that only run a model."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from parts import DEVICE, NAN, Net, batch, main, show
from torch import nn

MODES = {"no_grad": torch.no_grad, "inference": torch.inference_mode, "grad": torch.enable_grad}


class Pooled(nn.Module):
    """Changes its layers' outputs in place, as a served model may."""

    def __init__(self):
        super().__init__()
        self.net, self.project = Net(), nn.Linear(1, 8, bias=False)

    def forward(self, x, weights):
        hidden = self.project(self.net(x))
        if torch.is_grad_enabled():
            return hidden * weights / (hidden * weights).norm(dim=1, keepdim=True)
        hidden *= weights
        hidden /= hidden.norm(dim=1, keepdim=True)
        return hidden


def request(model, fault=None):
    model.net.blocks[1].root.fault = "forward" if fault == "layer" else None
    weights = torch.ones(4, 1, device=DEVICE)
    weights[2] = float(fault != "model")
    return model(batch(fault == "input"), weights).sum()


def serves(mode, fault, *bad):
    model = Pooled().to(DEVICE).train(mode == "grad")
    with MODES[mode]():
        for call in range(30):
            show(call, request(model, fault if str(call) in bad else None))


def dies():
    model = Pooled().to(DEVICE).eval()
    with torch.no_grad():
        for call in range(9):
            show(call, answer := request(model, "layer" if call == 6 else None))
            assert answer.isfinite()


def waits_after_a_bad_call():
    model = Pooled().to(DEVICE).eval()
    with torch.no_grad():
        for call in range(4):
            request(model, "layer" if call == 3 else None)
    sys.stdin.read()


def on_threads():
    """Two calls at a time are inside the model."""
    model, both = Pooled().to(DEVICE).eval(), threading.Barrier(2)
    model.net.stem.register_forward_hook(lambda *_: (both.wait(), None)[1])

    @torch.no_grad()
    def answer(call):
        return model(batch(call == 7), torch.ones(4, 1, device=DEVICE)).isnan().sum()

    with ThreadPoolExecutor(2) as pool:
        for call, bad in enumerate(pool.map(answer, range(12))):
            show(call, bad)


def chained():
    first, second = Net().to(DEVICE).eval(), nn.Linear(1, 1).to(DEVICE).eval()
    with torch.no_grad():
        for call in range(9):
            first.blocks[0].root.fault = "forward" if call > 2 else None
            show(call, second(first(batch())).sum())


def returns_its_cache():
    class Cached(Net):
        def forward(self, x, cache):
            return super().forward(x), cache.index_fill(0, torch.tensor([0], device=DEVICE), 1)

    model, cache = Cached().to(DEVICE).eval(), torch.full((4,), NAN, device=DEVICE)
    with torch.no_grad():
        for call in range(15):
            answer, cache = model(batch(), cache)
            show(call, answer.sum())


def adds_in_place(mode, fault, width="8"):
    """A bad branch overwrites the tensor that it, and every module before it, was given."""

    class Scale(nn.Module):
        factor = 1.0

        def forward(self, x):
            return x * self.factor

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch, self.offset = Scale(), 0.0

        def forward(self, x):
            x += self.offset
            x += self.branch(x)
            return x

    model = nn.Sequential(nn.Linear(8, int(width)), Residual(), Residual()).to(DEVICE).eval()
    with MODES[mode]():
        for call in range(8):
            value = NAN if call == 5 else 1.0
            if fault == "branch":
                model[2].branch.factor = value
            else:
                model[2].offset = value
            show(call, model(batch()).sum())


def reads_past_its_cache():
    class Cached(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.register_buffer("cache", torch.full((9, 8), NAN), persistent=False)

        def forward(self, x, position):
            self.cache[position] = super().forward(x)[0]
            return self.cache[: position + 1 + (position == 5)].mean(0)

    model = Cached().to(DEVICE).eval()
    with torch.no_grad():
        for call in range(8):
            show(call, model(batch(), call).sum())


def generates(how, cache):
    """One layer overflows for row 1 of the batch, in call 5."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_attention_heads=2, **sizes))

    class Gain(nn.Module):
        def forward(self, x):
            return x * gains * gains

    gains = torch.ones(3, 1, 1, device=DEVICE)
    model.model.layers[1].mlp.act_fn = Gain()
    model = model.to(DEVICE).eval()
    if how == "compiled":
        model.forward = torch.compile(
            model.forward, backend=os.environ.get("JOB_BACKEND", "aot_eager")
        )

    def before_each_token(tokens, scores):
        gains[1] = 1e30 if tokens.shape[1] == 8 else 1
        return scores

    prompts = torch.randint(3, 16, (3, 4)).to(DEVICE)
    options = {"cache_implementation": cache, "logits_processor": [before_each_token]}
    with MODES.get(how, torch.inference_mode)():
        tokens = model.generate(prompts, min_new_tokens=8, max_new_tokens=8, **options)
    show(0, tokens.sum())


if __name__ == "__main__":
    main(globals())
