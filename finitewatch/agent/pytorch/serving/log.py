"""Notes the module calls inside one call of a served model, and reads none of their tensors.

A decoding step calls hundreds of small modules, so this runs outside the guard and does as little
as it can. The tensors are read afterwards, and only if the model's output is bad. A tensor may have
been overwritten by then, which its version shows. Under `inference_mode` tensors have no version,
so the outputs of the job's own modules are cloned.

A module's first logged call also shows whether the job overwrites its argument, as `x += block(x)`
does, or its output. If so, they are cloned in every later call.
"""

from dataclasses import dataclass, field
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


@dataclass(slots=True)
class KnownModules:
    # A module of such a type can be run again, so its output needs no clone.
    pure_types: set[type] = field(default_factory=set)
    is_overwritten: dict[int, bool] = field(default_factory=dict)  # by the module's id
    # Of the pure modules whose arguments are not overwritten: the version that a new output has.
    output_versions: dict[int, int | None] = field(default_factory=dict)

    def forget(self, module: Any) -> None:
        self.is_overwritten.pop(id(module), None)
        self.output_versions.pop(id(module), None)


class CallLog:
    def __init__(
        self, known: KnownModules, inputs: list[tuple[str, Tensor]], measured_calls: int
    ) -> None:
        """So many calls are known to fit in `MAX_BYTES`, so their tensors need not be measured."""
        self.measured_calls, self._output_versions = measured_calls, known.output_versions
        self._pure_types, self._is_overwritten = known.pure_types, known.is_overwritten
        self.inputs = [(label, tensor, stamp_of(tensor)) for label, tensor in inputs]
        self.calls: list[Entry] = []
        self.arguments: dict[int, tuple[Tensor, Stamp]] = {}  # the first one, by the entry's id
        self.bytes = 0
        self.doubt: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.bytes <= MAX_BYTES and len(self.calls) < _MAX_CALLS

    @uncompiled
    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], through: Any) -> Any:
        """Calls the module and notes that. Each further function here would slow a step by 1%.

        `through` is another library's `Module.__call__`. Without one, this stands in for PyTorch's.
        """
        entry, calls = [module, args, kwargs], self.calls
        key = id(module)
        if key in self._output_versions and len(calls) < self.measured_calls and through is None:
            calls.append(entry)
            output = (module._compiled_call_impl or module._call_impl)(*args, **kwargs)
            entry += output, self._output_versions.get(key), len(calls)
            return output
        is_overwritten = self._is_overwritten.get(key)
        if self.bytes <= MAX_BYTES and len(calls) < _MAX_CALLS:
            calls.append(entry)
            if is_overwritten is not False:
                given = args[0] if args else next(iter(kwargs.values()), None)
                self.arguments[id(entry)] = given, stamp_of(given, clones=bool(is_overwritten))
        if through is None:
            output = (module._compiled_call_impl or module._call_impl)(*args, **kwargs)
        else:
            output = through(module, *args, **kwargs)
        first = output[0] if type(output) is tuple and output else output
        stamp: Stamp = None
        if type(first) is Tensor and first.layout is torch.strided:
            self.bytes += (size := first.nbytes)
            if not (is_inference := first.is_inference()):
                stamp = first._version
            if (is_inference or is_overwritten) and type(module) not in self._pure_types:
                stamp = first.clone() if size <= MAX_CLONED_BYTES else stamp
        entry += output, stamp, len(calls)
        return output

    def learn_overwrites(self) -> None:
        """Call this when the outermost call has ended."""
        known = self._is_overwritten
        if len(known) > _MAX_CALLS:  # modules that are made on the fly
            known.clear()
            self._output_versions.clear()
        for entry in self.calls if self.arguments else ():
            if id(entry) in self.arguments and not known.get(id(module := entry[0])):
                stamped = [self.arguments[id(entry)]]
                if stamped[0][1] is None and type(stamped[0][0]) is Tensor:
                    continue  # it was too large for a clone
                if entry[3:] and isinstance(entry[4], int) and type(module) not in self._pure_types:
                    stamped.append((entry[3][0] if type(entry[3]) is tuple else entry[3], entry[4]))
                known[id(module)] = any(_has_changed(*each) for each in stamped)
                if known[id(module)]:
                    self._output_versions.pop(id(module), None)
                elif entry[3:] and type(module) in self._pure_types:
                    self._output_versions[id(module)] = entry[4]


@uncompiled
def stamp_of(tensor: Any, *, clones: bool = False) -> Stamp:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    is_inference = tensor.is_inference()
    if (clones or is_inference) and tensor.nbytes <= MAX_CLONED_BYTES:
        return tensor.clone()
    return None if is_inference else int(tensor._version)


def _has_changed(tensor: Tensor, stamp: Stamp) -> bool:
    if isinstance(stamp, Tensor):
        return stamp.is_floating_point() and not (stamp.is_meta or torch.equal(stamp, tensor))
    return stamp is not None and stamp != tensor._version
