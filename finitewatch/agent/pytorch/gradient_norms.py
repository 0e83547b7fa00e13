"""Measures the gradient norm of a job that does not clip with PyTorch's function.

That reads every gradient, so a large model is measured only in the turns that read everything.
"""

from typing import Any

import torch

from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import readable
from finitewatch.agent.steps.probes import Pass, Probe, ProbeKind

_SMALL = 1 << 20  # elements
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class GradientNorms:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._is_small = True

    def measure(self, optimizer: Any, into: Pass) -> None:
        if not (self._is_small or into.is_survey):
            return
        weights = (each for group in optimizer.param_groups for each in group["params"])
        given = (readable(each.grad) for each in weights if each.is_leaf)
        gradients = [
            each.detach()
            for each in given
            if each is not None and each.layout is torch.strided and each.dtype in _DTYPES
        ]
        self._is_small = sum(each.numel() for each in gradients) <= _SMALL
        if len({each.device for each in gradients}) == 1:
            wide = torch.float64 if gradients[0].dtype is torch.float64 else torch.float32
            same = [each for each in gradients if each.itemsize <= wide.itemsize]
            norm = torch.stack(torch._foreach_norm(same, 2, dtype=wide)).norm()
            probe = Probe(ProbeKind.FIGURE, "optimizer", None, "gradient_norm")
            self._prober.take(probe, norm, into)
