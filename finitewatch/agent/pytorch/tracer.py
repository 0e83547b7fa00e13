"""`--deep`: counts every operator's result, and remembers which one began each invalid tensor.

Blame follows the data: an operator whose input was already invalid passes on that input's cause.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from finitewatch.agent.census.counts import Counts
from finitewatch.agent.census.of_torch import count_tensor
from finitewatch.agent.census.torch_layouts import dtype_name
from finitewatch.agent.pytorch.frames import is_in_optimizer_step, job_frames
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.readable import readable
from finitewatch.agent.steps.probes import Cause, Layer, Probe

_MAX_REMEMBERED = 1_000_000
COLLECTIVES = (
    "c10d",
    "_c10d_functional",
    "c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
)
_NOT_TRACED = (*COLLECTIVES, "profiler", "prim", "fsdp")
_UNWRITTEN = ("empty", "new_empty", "resize_", "set_")

_Inherited = list[tuple[Cause, Counts]]  # of each invalid input
_Place = tuple[str | None, int | None, Layer | None]  # file, line and module


class OperatorTracer(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(
        self,
        guarded: Callable[..., Any],
        position: Callable[[], tuple[str, Layer | None]],
        is_declared: Callable[[str, Layer | None], bool],
    ) -> None:
        super().__init__()
        self._guarded = guarded
        self._position = position
        self._is_declared = is_declared
        self._causes: dict[int, Cause] = {}  # by storage
        self._places: dict[int, _Place] = {}  # by autograd's sequence number
        self._masks: set[tuple[str, str | None, int | None]] = set()
        self._order = 0
        self.is_on = self.is_functional = False
        self.on_operator: Callable[[Any, Any, dict[str, Any], Any], None] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch.compile would compile nothing, and raise under `fullgraph=True`."""
        return True

    def switch(self, wanted: bool) -> None:
        """Turns tracing on or off. Modes form a stack, so does nothing while the job has a mode."""
        depth = torch._C._len_torch_dispatch_stack()
        if wanted == self.is_on or torch.is_inference_mode_enabled() or depth != self.is_on:
            return
        self.is_on = wanted
        if wanted:
            self.__enter__()
        else:
            self.__exit__(None, None, None)
            self.forget()

    def forget(self) -> None:
        self._causes.clear()
        self._places.clear()

    def learn(self, healthy: Sequence[Probe]) -> None:
        causes = [probe.cause for probe in healthy if probe.cause]
        self._masks.update((c.op, c.file, c.line) for c in causes if c.counts.has_no_nan_or_posinf)

    def cause_of(self, tensor: torch.Tensor) -> Cause | None:
        return self._causes.get(storage_of(tensor)) if self._causes else None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload) or func.namespace in _NOT_TRACED:
            return func(*args, **kwargs)
        inherited = self._guarded(self._before, func, args, kwargs)
        result = self._compute(func, args, kwargs)
        if inherited is not None:
            self._guarded(self._after, func, args, kwargs, result, inherited)
        return result

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> _Inherited | None:
        if len(self._places) + len(self._causes) > _MAX_REMEMBERED:
            self.forget()
        # If this operator has an autograd node, that node was the last one created.
        number = torch.autograd._get_sequence_nr() - 1
        if number not in self._places:
            self._places[number] = self._place()
        if func.is_view and func.overloadpacket.__name__ != "lift_fresh":
            return None
        return self._inherited((args, kwargs))

    def _inherited(self, inputs: Any) -> _Inherited:
        tensors = _readable_in(inputs) if self._causes else ()
        causes = [(cause, count_tensor(each)) for each in tensors if (cause := self.cause_of(each))]
        return [(cause, counts) for cause, counts in causes if counts.invalid]

    def _after(
        self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, inherited: _Inherited
    ) -> None:
        if self.on_operator is not None:
            self.on_operator(func, args, kwargs, result)
        name = func.overloadpacket.__name__
        is_given = name == "lift_fresh" or _has_neginf((*args, *kwargs.values()))
        for tensor in _distinct((result, _mutated(func, args, kwargs))):
            counts = Counts() if name.startswith(_UNWRITTEN) else count_tensor(tensor)
            if counts.invalid:
                self._blame(str(func.overloadpacket), tensor, counts, inherited, is_given)
            elif not func._schema.is_mutable or _is_whole(tensor):
                self._causes.pop(storage_of(tensor), None)

    def _blame(
        self, op: str, tensor: torch.Tensor, counts: Counts, inherited: _Inherited, is_given: bool
    ) -> None:
        earlier = [each for each in inherited if not each[0].is_mask]
        if counts.has_no_nan_or_posinf:
            earlier = earlier or inherited

        def precedence(each: tuple[Cause, Counts]) -> tuple[bool, bool, int]:
            """An input with only -Inf ranks late, since it may be an unrecognised mask."""
            return each[0].is_declared, each[1].has_no_nan_or_posinf, each[0].order

        cause = min(earlier, key=precedence)[0] if earlier else None
        self._set_cause(tensor, cause or self._cause(op, tensor, counts, is_given))

    def _set_cause(self, tensor: torch.Tensor, cause: Cause) -> None:
        self._causes[storage_of(tensor)] = cause

    def _cause(self, op: str, tensor: torch.Tensor, counts: Counts, is_given: bool) -> Cause:
        self._order += 1
        node = torch._C._current_autograd_node()
        # Outside torch.func, a node with gradients on means checkpointing's second forward pass.
        if node is not None and (self.is_functional or not torch.is_grad_enabled()):
            op, phase = node.name().rpartition("::")[2], "backward"
            file, line, layer = self._places.get(node._sequence_nr(), (None, None, None))
        else:
            phase = "optimizer" if is_in_optimizer_step() else self._position()[0]
            file, line, layer = self._place()
        is_known = is_given or (op, file, line) in self._masks
        is_log_of_mask = counts.abs_max == 0 and counts.neginf < tensor.numel()
        is_mask = counts.has_no_nan_or_posinf and (is_known or is_log_of_mask)
        found = counts, dtype_name(tensor), tensor.numel()
        is_declared = self._is_declared(phase, layer)
        return Cause(op, file, line, layer, phase, *found, self._order, is_mask, is_declared)

    def _place(self) -> _Place:
        layer = self._position()[1]
        if frames := job_frames(1):
            return frames[0].f_code.co_filename, frames[0].f_lineno, layer
        return None, None, layer


def _readable_in(values: Any) -> Iterator[torch.Tensor]:
    return (each for _, tensor in tensors_in(values) if (each := readable(tensor)) is not None)


def _distinct(values: Any) -> list[torch.Tensor]:
    return list({id(each): each for each in _readable_in(values)}.values())


def _mutated(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments if func._schema.is_mutable else ())
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)


def _is_whole(tensor: torch.Tensor) -> bool:
    return not torch._C._has_storage(tensor) or tensor.nbytes == tensor.untyped_storage().nbytes()


def _has_neginf(values: Sequence[Any]) -> bool:
    return any(type(value) is float and value == -math.inf for value in values)
