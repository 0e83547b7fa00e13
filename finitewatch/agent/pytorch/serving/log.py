"""Notes the module calls inside one call of a served model, and reads none of their tensors.

A decoding step calls hundreds of small modules, so this runs outside the guard and does as little
as it can. The tensors are read afterwards, and only if the model's output is bad. A tensor may have
been overwritten by then, which its version shows. Under `inference_mode` tensors have no version,
so the outputs of the job's own modules are cloned.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from finitewatch.agent.pytorch.wrapping import uncompiled

MAX_BYTES = 64 << 20
MAX_CLONED_BYTES = 256 << 10
_MAX_CALLS = 65_536

# What is known of a tensor's earlier values: its version, a clone, or nothing.
Stamp: TypeAlias = "int | Tensor | None"
# A module, its arguments and its keyword arguments. Once it has returned, also its output, the
# stamp of the output's first tensor, and how many calls had begun by then.
Entry = list[Any]


class CallLog:
    def __init__(self, pure_types: set[type], inputs: list[tuple[str, Tensor]]) -> None:
        """A module of one of `pure_types` can be run again, so its output needs no clone."""
        self._pure_types = pure_types
        self.inputs = [(label, tensor, stamp_of(tensor)) for label, tensor in inputs]
        self.calls: list[Entry] = []
        self.bytes = 0
        self.doubt: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.bytes <= MAX_BYTES and len(self.calls) < _MAX_CALLS

    @uncompiled
    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        entry = [module, args, kwargs]
        if self.bytes <= MAX_BYTES and len(self.calls) < _MAX_CALLS:
            self.calls.append(entry)
        return entry

    @uncompiled
    def leave(self, entry: Entry, output: Any) -> Any:
        first = output[0] if type(output) is tuple and output else output
        stamp: Stamp = None
        if type(first) is Tensor and first.layout is torch.strided and not first.is_nested:
            self.bytes += first.nbytes
            if not first.is_inference():
                stamp = first._version
            elif type(entry[0]) not in self._pure_types:
                stamp = stamp_of(first)
        entry += output, stamp, len(self.calls)
        return output


@uncompiled
def stamp_of(tensor: Tensor) -> Stamp:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if not tensor.is_inference():
        return int(tensor._version)
    return tensor.clone() if tensor.nbytes <= MAX_CLONED_BYTES else None
