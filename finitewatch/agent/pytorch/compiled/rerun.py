"""Runs one call of a compiled graph again, an operator at a time, to find where it went wrong.

A rerun runs the traced graph and not the job's Python code, so a module's counters, caches and
hooks are not touched. It works on copies, restores the generators, and enters no collective.

Compiled code may draw different random numbers than a rerun, and may round less, so a rerun can
find a fault that the job never had. In those cases the rerun is repeated with new random numbers or
with fused rounding, and the origin is marked uncertain if the answer changes.
"""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from finitewatch.agent.pytorch.compiled.graph_tracer import GraphTracer
from finitewatch.agent.pytorch.compiled.inputs import put_together
from finitewatch.agent.pytorch.compiled.request import RerunRequest
from finitewatch.agent.pytorch.random_state import set_torch_states, torch_states
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import Cause

MAX_SECONDS = 120.0  # other ranks wait meanwhile, and their collectives time out after ten minutes
_OTHER_DRAWS = 2


def rerun(request: RerunRequest, copies: Sequence[torch.Tensor]) -> dict[str, Cause]:
    """The cause of each invalid output, by its label, and the first cause of each phase."""
    deadline = time.monotonic() + 0.9 * MAX_SECONDS  # before the job stops waiting

    def run(*, is_fused: bool = False) -> tuple[dict[str, Cause], GraphTracer]:
        tensors = iter(copies)
        # A graph that returns nothing differentiable may take gradients itself.
        with_gradients = bool(request.output_gradients) or not request.has_differentiable_outputs
        inputs = put_together(request.inputs, tensors, with_gradients=with_gradients)
        given = put_together([*request.output_gradients.values()], tensors, with_gradients=False)
        tracer = GraphTracer(request, deadline, is_fused=is_fused)
        return tracer.run(inputs, dict(zip(request.output_gradients, given, strict=True))), tracer

    with contextlib.ExitStack() as stack:
        if request.stream is not None:
            torch.cuda.set_stream(request.stream)
        stack.callback(set_torch_states, torch_states())
        set_torch_states(request.random_states)
        # Autograd's own threads may be blocked, waiting for this rerun.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        found, tracer = run()
        try:
            doubt = _doubt(request, found, tracer.random_states, lambda each: run(is_fused=each)[0])
        except TimeoutError:
            doubt = blind_spots.NOT_CONFIRMED
    return {label: replace(cause, doubt=cause.doubt or doubt) for label, cause in found.items()}


def _doubt(
    request: RerunRequest,
    found: dict[str, Cause],
    random_states: Mapping[str, torch.Tensor],
    run: Callable[[bool], dict[str, Cause]],
) -> str | None:
    if not (places := _places(found)):
        return None
    known = request.random_states, request.random_states_after
    drew_others = not any(_are_equal(random_states, states) for states in known)
    # Each run continues from the last run's generator state, and so draws new numbers.
    if drew_others and any(_places(run(False)) != places for _ in range(_OTHER_DRAWS)):
        return blind_spots.OTHER_RANDOM_NUMBERS
    if any(cause.dtype == "float16" and not cause.counts.nan for cause in found.values()):
        set_torch_states(request.random_states)
        if _places(run(True)) not in ({}, places):
            return blind_spots.OTHER_ROUNDING
    return None


def _places(found: dict[str, Cause]) -> dict[str, object]:
    first = {phase: found[phase] for phase in ("forward", "backward") if phase in found}
    return {phase: (c.phase, c.layer, c.file, c.line) for phase, c in first.items()}


def _are_equal(ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]) -> bool:
    return all(key in theirs and torch.equal(state, theirs[key]) for key, state in ours.items())
