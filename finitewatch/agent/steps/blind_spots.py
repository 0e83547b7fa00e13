"""What the watcher cannot see, in the words that it reports them with."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

COMPILED = "modules inside torch.compile are not watched; what enters and leaves them may be"
SCRIPTED = "modules inside TorchScript are not watched; what enters and leaves them is"
GRAPHED = "CUDA graphs are not watched"
THREADED = "modules that run on other threads than the training loop's are not watched"
TRANSFORMED = "modules inside torch.func transforms are not watched"
OTHER_DEVICE = "only tensors on the CPU and on CUDA or ROCm devices are watched"
DEVICE_FAILED = "the GPU failed, and took the last counts with it; --deep reads them in time"

_DEVICES = ("cpu", "cuda", "meta")


def has_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return "stats" in counters and counters["stats"]["unique_graphs"] > 0


def of_module(module: Any) -> Iterator[str]:
    if isinstance(module, torch.jit.ScriptModule):
        yield SCRIPTED
    if any(p is not None and p.device.type not in _DEVICES for p in module._parameters.values()):
        yield OTHER_DEVICE
