"""Probes parameters and buffers. Only a change from finite to invalid counts as damage.

A weight that no optimizer trains, such as a moving average, is usually written after the update. So
it is read between the turns, and its damage belongs to the turn before.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch._C._functorch import is_gradtrackingtensor

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.census.torch_layouts import version_of
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import readable, unbatched
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import Layer, Pass, Probe, ProbeKind
from finitewatch.protocol.tensor_records import MAX_TEXT_CHARS, KnownCause

_MAX_NAMED = 64


class _State(Enum):
    NEW = auto()
    FINITE = auto()
    DAMAGED = auto()
    EXEMPT = auto()  # invalid when first seen, like a mask or an unwritten cache


@dataclass(slots=True, eq=False)
class WeightSlot:
    """Stands for a weight, since `Module.to` swaps tensors and fails on weakly referenced ones."""

    layer: Layer | None
    name: str
    is_buffer: bool
    owner: Callable[[], object]
    state: _State = _State.NEW
    stamp: tuple[int, int] | None = None  # the tensor's id and version at its last read
    hooked: int = 0  # the id of the parameter that has the gradient hook
    is_trained: bool = False  # by an optimizer
    is_written: bool = False  # its values have changed between two reads
    abs_max: float | None = None


@dataclass(slots=True)
class _Owner:
    reference: Callable[[], Any]
    layer: Layer | None  # None for an optimizer
    slots: dict[object, WeightSlot] = field(default_factory=dict)


class WeightProbes:
    def __init__(
        self,
        on_local_gradient: Callable[[WeightSlot, Any], None],
        is_declared: Callable[[Probe], bool],
    ) -> None:
        self._is_declared = is_declared
        self._on_local_gradient = on_local_gradient
        self._modules: list[_Owner] = []
        self._optimizers: list[_Owner] = []
        self._damaged: set[WeightSlot] = set()
        self._never_finite: dict[WeightSlot, Probe] = {}
        self._untrained: list[_Owner] = []  # have such weights, in a job that has an optimizer
        self._has_trained = False
        self._checked: set[WeightSlot] = set()  # since their last update
        # One gradient of the last backward pass. A change to it shows that the job has used them.
        self._sample_gradient: tuple[_Owner, object, int, int, int] | None = None
        # Set if another thread trains too. Reading `.grad` while that thread clears it crashes.
        self.is_shared = False
        self._called: set[int] = set()  # the models that were called in this turn
        self._has_new_model = self.has_new = False

    def add_module(self, module: torch.nn.Module, layer: Layer) -> None:
        self._modules.append(_Owner(weakref.ref(module), layer))
        self._has_new_model |= layer.is_model
        self.has_new = True

    def note_call(self, layer: Layer) -> None:
        self._called.add(layer.model_id)

    def add_optimizer(self, optimizer: Any) -> None:
        """Adds the tensors that the optimizer trains and that no module holds."""
        if not any(owner.reference() is optimizer for owner in self._optimizers):
            self._optimizers.append(_Owner(weakref.ref(optimizer), None))
            self.has_new = True

    def check_new(self, prober: Prober, into: Pass) -> None:
        self.has_new = False
        self._check(prober, into, lambda slot, _: slot.stamp is None)

    def note_load(self) -> None:
        """What `load_state_dict` has written is a new weight, which may be bad from its start."""
        for _, _, slot, tensor in self._tensors():
            # A target network is loaded from the trained one all the time, and keeps its past.
            is_copy = self._has_trained and not slot.is_trained
            if slot.stamp != _id_and_version(tensor) and not is_copy:
                slot.stamp, self.has_new = None, True

    def check_updated(self, optimizer: Any, prober: Prober, into: Pass) -> list[Reading]:
        ids = {id(each) for group in optimizer.param_groups for each in group["params"]}

        def is_wanted(slot: WeightSlot, tensor: torch.Tensor) -> bool:
            slot.is_trained |= id(tensor) in ids
            return id(tensor) in ids and _may_have_changed(slot, tensor)

        cause = KnownCause.UPDATE_WITH_EPS if "eps" in getattr(optimizer, "defaults", ()) else None
        probes, self._has_trained = self._check(prober, into, is_wanted, cause=cause), True
        self._checked.update(probe.subject for probe in probes)
        return [probe.reading for probe in probes]

    def check_untrained(self, prober: Prober, into: Pass, *, is_evaluating: bool) -> None:
        """Before an evaluation reads them all, since a write through `.data` leaves no trace."""
        unseen = set()

        def is_wanted(slot: WeightSlot, tensor: torch.Tensor) -> bool:
            if slot.is_trained or slot.is_buffer:
                return False
            if not (slot.is_written or _may_have_changed(slot, tensor)):
                unseen.add(slot)
            return is_evaluating or slot.is_written

        cause = KnownCause.UNTRAINED_WEIGHT
        for probe in self._check(prober, into, is_wanted, self._untrained, cause):
            probe.doubt = blind_spots.WRITTEN_UNSEEN if probe.subject in unseen else None

    def check_rest(self, prober: Prober, into: Pass) -> None:
        checked, called, self._checked, self._called = self._checked, self._called, set(), set()
        if self._has_new_model and into.has_backward:  # a sweep has moved on to its next model
            for slot in [s for s in self._damaged if s.layer and s.layer.model_id not in called]:
                slot.state = _State.EXEMPT
                self._damaged.remove(slot)
            self._note_damage(into)
        self._has_new_model = False
        has_bad_loss = ProbeKind.LOSS in into.kinds  # a `.data` write changes no version

        def is_wanted(slot: WeightSlot, tensor: torch.Tensor) -> bool:
            is_untrained = self._has_trained and not (slot.is_trained or slot.is_buffer)
            if is_untrained and slot.layer is not None:
                untrained.add(slot.layer)
            if has_bad_loss and slot.layer is not None and slot.layer.model_id in called:
                return slot not in checked
            is_read_later = is_untrained and slot.is_written and slot.layer is not None
            return not (slot in checked or is_read_later) and _may_have_changed(slot, tensor)

        untrained: set[Layer] = set()
        self._check(prober, into, is_wanted)
        self._untrained = (
            [each for each in self._modules if each.layer in untrained] if untrained else []
        )

    def forget_checks(self) -> None:
        self._checked.clear()

    def check_buffers(self, prober: Prober, into: Pass) -> None:
        self._check(prober, into, lambda slot, _: slot.is_buffer)

    def hook_parameters(self) -> None:
        """Hooks see this rank's own gradients. `.grad` holds the all-reduced ones."""
        for _, _, slot, tensor in self._tensors():
            if tensor.requires_grad and tensor.is_leaf and slot.hooked != id(tensor):
                slot.hooked = id(tensor)
                if not isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
                    hook = partial(self._on_local_gradient, slot)
                    tensor.register_hook(torch.utils.hooks.unserializable_hook(hook))

    def gradients(self) -> list[tuple[WeightSlot, torch.Tensor]]:
        """The weights' gradients, last module first, which is roughly the backward pass's order."""
        pairs = []
        self._sample_gradient = None
        for owner, key, slot, tensor in () if self.is_shared else self._tensors():
            gradient = tensor.grad if tensor.is_leaf else None
            if gradient is not None and (values := readable(gradient)) is not None:
                self._sample_gradient = owner, key, tensor._version, id(gradient), gradient._version
                pairs.append((slot, values))
        return pairs[::-1]

    def transformed(self) -> dict[int, WeightSlot]:
        """By id, the tensors that replace the weights inside the current `torch.func.grad` call."""
        tensors = ((slot, unbatched(tensor)) for _, _, slot, tensor in self._tensors())
        return {id(tensor): slot for slot, tensor in tensors if is_gradtrackingtensor(tensor)}

    def among(self, tensors: Any) -> dict[int, WeightSlot]:
        ids = set(map(id, tensors))
        return {id(tensor): slot for _, _, slot, tensor in self._tensors() if id(tensor) in ids}

    def were_gradients_used(self, *, or_weights_changed: bool) -> bool:
        """Whether gradients were changed or cleared, which no loop does between micro-batches."""
        if self._sample_gradient is None or self.is_shared:
            return False
        owner, key, version, gradient_id, gradient_version = self._sample_gradient
        tensor = next((each for name, _, each in _tensors_of(owner) if name == key), None)
        if tensor is not None and not tensor.is_leaf:  # `functional_call` has swapped it
            return False
        if tensor is None or tensor.grad is None:
            return True
        if id(tensor.grad) == gradient_id and tensor.grad._version != gradient_version:
            return True
        return or_weights_changed and tensor._version != version

    def update_state(self, probe: Probe, into: Pass) -> bool:
        """Updates the slot's state from the probe's counts. Returns whether the damage is new."""
        slot, counts = probe.subject, probe.counts
        if probe.is_first_read:
            slot.state = _State.NEW
            self._damaged.discard(slot)
        before = slot.state
        slot.is_written |= slot.abs_max not in (None, counts.abs_max)
        slot.abs_max = counts.abs_max
        if before is _State.FINITE and into.damaged == 0 and not (self._damaged or counts.invalid):
            return False
        if not counts.invalid:
            is_reused = slot.is_buffer and before is _State.EXEMPT
            slot.state = _State.EXEMPT if is_reused else _State.FINITE
            self._damaged.discard(slot)
        elif self._is_declared(probe):
            slot.state = _State.EXEMPT
            self._damaged.discard(slot)
        elif before is _State.NEW or (slot.is_buffer and counts.has_no_nan_or_posinf):
            slot.state = before if before is _State.DAMAGED else _State.EXEMPT
        elif before is _State.FINITE:
            slot.state = _State.DAMAGED
            self._damaged.add(slot)
        self._note_damage(into)
        self._note_never_finite(probe, into, is_new=before is _State.NEW)
        return before is _State.FINITE and slot.state is _State.DAMAGED

    def _note_never_finite(self, probe: Probe, into: Pass, *, is_new: bool) -> None:
        """-Inf alone is a mask, and a buffer that the job writes is a cache."""
        slot, known = probe.subject, self._never_finite
        is_bad = not (probe.counts.has_no_nan_or_posinf or self._is_declared(probe))
        if is_new and is_bad:
            known[slot] = probe
        elif slot not in known:
            return
        elif not is_bad or (slot.is_buffer and probe.counts != known[slot].counts):
            del known[slot]
        into.never_finite = list(known.values())

    def _note_damage(self, into: Pass) -> None:
        into.damaged, into.damaged_buffers = len(self._damaged), None
        if 0 < into.damaged <= _MAX_NAMED and all(slot.is_buffer for slot in self._damaged):
            names = "\n".join(sorted(slot.name for slot in self._damaged))
            into.damaged_buffers = names if len(names) <= MAX_TEXT_CHARS else None

    def _check(
        self,
        prober: Prober,
        into: Pass,
        is_wanted: Callable[[WeightSlot, torch.Tensor], bool],
        owners: Sequence[_Owner] | None = None,
        cause: KnownCause | None = None,
    ) -> list[Probe]:
        self._damaged = {slot for slot in self._damaged if slot.owner() is not None}
        self._never_finite = {s: p for s, p in self._never_finite.items() if s.owner() is not None}
        pairs = []
        for _, _, slot, tensor in self._tensors(owners):
            if is_wanted(slot, tensor) and (values := readable(tensor)) is not None:
                phase = "forward" if slot.is_buffer else "optimizer"
                probe = Probe(
                    ProbeKind.WEIGHT, phase, slot.layer, slot.name, slot, known_cause=cause
                )
                probe.is_first_read, slot.stamp = slot.stamp is None, _id_and_version(tensor)
                pairs.append((probe, values))
        prober.take_many(pairs, into)
        return [probe for probe, _ in pairs]

    def _tensors(
        self, only: Sequence[_Owner] | None = None
    ) -> Iterator[tuple[_Owner, object, WeightSlot, torch.Tensor]]:
        seen: set[int] = set()
        for owners in (self._modules, self._optimizers) if only is None else ([*only],):
            owners[:] = [owner for owner in owners if owner.reference() is not None]
            for owner in owners:
                for key, is_buffer, tensor in _tensors_of(owner):
                    if id(tensor) not in seen:
                        seen.add(id(tensor))
                        if (slot := owner.slots.get(key)) is None:
                            name = _name(owner, key)
                            slot = WeightSlot(owner.layer, name, is_buffer, owner.reference)
                            owner.slots[key] = slot
                        yield owner, key, slot, tensor


def _tensors_of(owner: _Owner) -> list[tuple[object, bool, torch.Tensor]]:
    holder = owner.reference()
    if holder is None:
        return []
    if owner.layer is None:
        groups = getattr(holder, "param_groups", ())
        return [(i, False, p) for i, p in enumerate(p for each in groups for p in each["params"])]
    found = [(key, False, each) for key, each in holder._parameters.items() if each is not None]
    return found + [(key, True, each) for key, each in holder._buffers.items() if each is not None]


def _name(owner: _Owner, key: object) -> str:
    if owner.layer is None:
        return f"parameter {key} of {type(owner.reference()).__name__}"
    return f"{owner.layer.name or ''}.{key}".removeprefix(".")


def _id_and_version(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), version_of(tensor)


def _may_have_changed(slot: WeightSlot, tensor: torch.Tensor) -> bool:
    """Skips frozen weights. Never skips buffers: batch norm does not bump their version."""
    return slot.is_buffer or tensor.requires_grad or slot.stamp != _id_and_version(tensor)
