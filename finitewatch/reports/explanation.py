"""Explains a job's incidents in plain words, for the person on call."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from finitewatch.reports.roofline.captions import counted
from finitewatch.stages.incidents.summary import counts_of, layer, where, who

Json = Mapping[str, Any]

_RANKS_NAMED = 3
_DOUBTS = {
    "tie": "Several ranks went wrong at the same point.",
    "gap": "The record of a rank's first invalid tensor has not arrived.",
    "ranks_not_heard": "Some ranks have not reported this step, and one may have been first.",
    "received": "This rank only received the values, and the rank that made them is not known.",
    "blind_spot": "The tensor named is the first that could be seen, and may not be the first.",
}


def _has_low_headroom(job: Json) -> bool:
    return bool(job["headroom"] and job["headroom"]["is_low"])


def severity_key(job: Json) -> tuple[int, bool, bool]:
    """A sort key for the API's list of jobs, with the most severe first."""
    severity = {"critical": 0, "warning": 1}.get(job["severity"], 2)
    return severity, job["incident_state"] != "open", not _has_low_headroom(job)


def headline(job: Json) -> str:
    return job["summary"] or (_headroom_in_words(job["headroom"]) if _has_low_headroom(job) else "")


def _headroom_in_words(headroom: Json) -> str:
    name = headroom["module"]
    place = f"{headroom['tensor'] or 'tensor'}"
    if name and (headroom["tensor"] or "output").startswith("output"):
        place = f"{place} of {name}" if headroom["tensor"] else name
    return f"{place} overflows {headroom['dtype']} if it grows {headroom['ratio']:.3g} times."


def _tensor(site: Json) -> str:
    name = site["tensor"] or site["module"]
    if name.startswith("output") and layer(site):
        name = f"{name} of {layer(site)}"
    size = "" if site["elements"] is None else f" of {site['elements']:,}"
    return f"{name}: {counts_of(site)}{size} {site['dtype'] or 'element'} values"


def details(incident: Json) -> Iterator[tuple[str, str]]:
    origin = incident["origin"]
    node = None if origin["rank"] is None else origin["node"]  # `who` names it otherwise
    machine = ", ".join(filter(None, (node, origin["gpu_uuid"])))
    counting = " (counted from 0)" if origin["step_source"] == "inferred" else ""
    when = "" if origin["step"] is None else f", step {origin['step']}{counting}"
    attempt = f", attempt {incident['attempt']}" if incident["attempt"] else ""
    yield "Began", f"{who(origin)}{machine and f' ({machine})'}{when}{attempt}"
    if origin["tensor"] or origin["module"]:
        model = f", in {origin['model']}" if origin["model"] and origin["module"] else ""
        yield "Began", _tensor(origin) + model
    if origin["op"]:
        line = f" at {origin['file']}:{origin['line']}" if origin["file"] else ""
        yield "Began", f"{origin['op']}{line}"
    yield "First seen", incident["first_seen"]
    for doubt in origin["doubts"]:
        yield "Uncertain", _DOUBTS.get(doubt, doubt)
    if note := origin.get("note"):  # incidents from history may be older than this key
        yield "Uncertain", f"{note[0].upper()}{note[1:]}."
    for site in incident["candidates"][:_RANKS_NAMED]:
        yield "Uncertain", f"Candidate: {who(site)} {where(site)}".strip()
    for site in incident["spread"]:
        yield "Spread", f"step {site['step']}, {_tensor(site)}"
    for site in incident["other_ranks"][:_RANKS_NAMED]:
        verb = "received it" if site["received"] else "went wrong too"
        yield (
            "Spread",
            f"{who(site)} {verb}" + ("" if site["step"] is None else f" at step {site['step']}"),
        )
    if incident["affected_ranks"] > _RANKS_NAMED + 1:
        yield "Spread", f"{incident['affected_ranks']:,} ranks in all"
    for series in incident["series"][:_RANKS_NAMED]:
        usual = f"{series['usual_share']:.1%} of its records before"
        yield "Records", f"{series['name']}: {series['records']:,} invalid; {usual}"
    if damage := incident["first_damage"]:
        yield "Weights", f"Damaged since step {damage['step']}, first {_tensor(damage)}"
    elif incident["weights_damaged"] is not None:
        yield "Weights", "Damaged" if incident["weights_damaged"] else "Still finite"
    if capture := origin.get("capture"):
        yield "Capture", f"{capture} on {origin['node']}"
    if incident["last_clean_step"] is not None:
        yield "Last clean", f"step {incident['last_clean_step']}"
    yield from (("What to do", text) for text in _advice(incident))


def _advice(incident: Json) -> Iterator[str]:
    origin, clean = incident["origin"], incident["last_clean_step"]
    if incident["state"] == "recovered":
        yield "Nothing tonight: the job has recovered."
    elif incident["weights_damaged"]:
        stop = "Stop the job: it cannot recover. " if incident["state"] == "open" else ""
        resume = (
            "Start afresh"
            if clean is None
            else f"Resume from a checkpoint of step {clean} or earlier"
        )
        yield f"{stop}{resume}; `finitewatch scan` tells whether a checkpoint is finite."
    elif incident["reason"] == "divergence" and incident["severity"] == "critical":
        yield "The job has stopped learning, but its weights are finite and worth saving."
    if likely := _likely_cause(origin):
        yield likely
    if capture := origin.get("capture"):
        command = f"finitewatch replay {shlex.quote(capture)} -- COMMAND..."
        yield f"To run the step again and see whether it recurs: {command}"
    elif (
        origin["tensor"]
        and not origin["op"]
        and not origin.get("note")
        and origin["phase"] != "input"
    ):
        first = max(0, origin["step"] - 1)
        steps = f"{first}-{origin['step']}" if origin["step"] else "0"
        yield f"For the operator and the line, run it again with --deep-steps {steps}."


def _likely_cause(origin: Json) -> str | None:
    phase, is_half = origin["phase"], origin["dtype"] == "float16"
    if origin["metric"]:
        return "The job's quarantined records have every value, with its kernel and cause."
    if origin["tensor"] is None or {"received", "blind_spot"}.intersection(origin["doubts"]):
        return None
    if phase == "input":
        return f"Look at the data that {who(origin)} loaded for step {origin['step']}."
    if phase == "optimizer":
        hint = "Adam's default eps is 0 in float16: keep the weights in float32."
        return "The gradients were finite. " + (
            hint if is_half else "Check the learning rate and eps."
        )
    if is_half and not origin["nan"]:
        return "That is likely a float16 overflow, past 65,504. Use bfloat16 or float32 there."
    if phase == "backward":
        return "Look for sqrt, log, pow or a norm at 0: their values are finite, their slopes not."
    if phase == "loss":
        return "The model's outputs were fine. Look at the labels, and for log(0) or x/0."
    return (
        "Look for 0/0, log or sqrt of a negative number, an overflow, or a row that is all masked."
    )


def notes(report: Json) -> Iterator[tuple[str, str]]:
    training, headroom = report["training"] or {}, report["headroom"]
    if headroom and headroom["is_low"]:
        yield "Headroom", f"Low: {_headroom_in_words(headroom)}"
    if training.get("skipped_steps"):
        yield "Skipped", f"{counted(training['skipped_steps'], 'step')}, for non-finite gradients"
    totals: dict[str, dict[str, int]] = {}
    for row in report["tensor_invalid_values"] if not report["incidents"] else ():
        counts = totals.setdefault(row["phase"], {"nan": 0, "posinf": 0, "neginf": 0})
        counts[row["kind"]] = row["count"]
    for phase, counts in totals.items():
        yield "Counted", f"{counts_of(counts)} in {phase} tensors, with no sign of damage"
    for note in training.get("blind_spots", ()):
        yield "Blind spot", note
