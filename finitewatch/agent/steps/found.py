"""Collects the invalid probes of finished passes, with what reruns have learned about them."""

from collections.abc import Sequence
from dataclasses import replace

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.declared import without_propagated
from finitewatch.agent.steps.probes import Cause, GraphResult, Pass, Probe, ProbeKind

_Reruns = dict[tuple[int, str], Cause | str]


def take_found(passes: Sequence[Pass]) -> tuple[list[Probe], list[Probe]]:
    """Removes the passes' invalid probes, and returns the undeclared and the declared ones."""
    found, declared = [], []
    for each in passes:
        had_its_loss = each.is_reached or each.has_backward
        found += [p for p in each.found if not (had_its_loss and p.kind is ProbeKind.INFERRED_LOSS)]
        declared += each.declared
        each.found, each.declared = [], []  # breaks the cycle probe -> tap -> pass
    if declared:
        found = without_propagated(found, declared)
    _fill_recorded(passes, found)
    _add_causes([probe for probe in found if probe.graph_result], passes)
    if found:
        reruns = {key: value for each in passes for key, value in each.reruns.items()}
        found = _without_harmless_arguments(found, reruns)
        found += _found_by_reruns(passes, reruns, {probe.graph_result for probe in found})
    return sorted(found, key=lambda probe: probe.order), declared


def _fill_recorded(passes: Sequence[Pass], found: list[Probe]) -> None:
    """Gives the probes of a CUDA graph's capture the counts of its worst replay.

    Blame reads the counts of a probe's neighbours, and a replayed probe's neighbours are the probes
    that were recorded during the capture.
    """
    replays = [readings for each in passes for readings in each.replayed] if found else []
    invalid = {probe.reading for probe in found}
    worst = max(replays, key=lambda each: len(invalid.intersection(each.values())), default={})
    for recorded, reading in worst.items():
        recorded.counts = reading.counts


def _without_harmless_arguments(found: list[Probe], reruns: _Reruns) -> list[Probe]:
    """Drops invalid arguments of a compiled function that, by its rerun, did not cause the fault.

    Such a function takes labels as well as the model's inputs, and may mask NaN in either.
    """
    kept = []
    for probe in found:
        call = probe.argument_of
        results = () if call is None else (reruns.get((call, p)) for p in ("forward", "backward"))
        cause = next((c for c in results if isinstance(c, Cause) and not c.is_declared), None)
        if cause is None or cause.doubt or cause.op == "input":
            kept.append(probe)
        elif cause.reads_bad_input:
            is_label = cause.phase == "loss"
            kept.append(replace(probe, phase="loss") if is_label else probe)
    return kept


def _found_by_reruns(
    passes: Sequence[Pass], reruns: _Reruns, known: set[GraphResult | None]
) -> list[Probe]:
    """Compiled outputs that were not read, as the loss was finite, but that a rerun found bad."""
    found = []
    for probe in (probe for each in passes for probe in each.unread):
        if (result := probe.graph_result) is not None and result not in known:
            cause = reruns.get((result.call, result.label))
            if isinstance(cause, Cause):
                reading = Reading(cause.dtype, cause.counts)
                found.append(replace(probe, reading=reading, cause=cause, doubt=cause.doubt))
    return found


def _add_causes(results: list[Probe], passes: Sequence[Pass]) -> None:
    """Sets each probe's cause. A later rerun may find a cause that an earlier rerun missed."""
    reruns = [each.reruns for each in passes if each.reruns] if results else []
    for probe in results:
        assert probe.graph_result is not None
        call, label, _ = probe.graph_result
        keys = (call, label), (call, "backward" if probe.phase == "backward" else "forward")
        found = [each[key] for key in keys for each in reruns if key in each]
        causes = [each for each in found if isinstance(each, Cause)]
        if not probe.counts.has_no_nan_or_posinf:
            causes = [each for each in causes if not each.explains_only_neginf]
        probe.cause = causes[0] if causes else None
        if probe.cause is None or probe.cause.is_declared:
            probe.doubt = next(
                (each for each in found if isinstance(each, str)), blind_spots.NOT_RERUN
            )
        else:
            probe.doubt = probe.cause.doubt
