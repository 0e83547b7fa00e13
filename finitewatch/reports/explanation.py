"""Explains a job's incidents in plain words, for the person on call."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from finitewatch.reports.advice import advice
from finitewatch.reports.endings import attempt_in_words, earlier_endings, ending
from finitewatch.reports.gpu_health import gpu_in_words
from finitewatch.reports.harmless import harmless_values
from finitewatch.reports.moments import to_the_minute
from finitewatch.reports.roofline.captions import counted
from finitewatch.stages.incidents.summary import counts_of, layer, step_of, where, who

Json = Mapping[str, Any]

_RANKS_NAMED = 3
_STEPS_SHOWN = 4
_LAST_TIME = 2**33  # a job's clock can say anything
_COUNTING = {"inferred": " (inferred from the job's loop)", "call": " (counted from 0)"}
_DOUBTS = {
    "tie": "Several ranks went wrong at the same point.",
    "gap": "The record of a rank's first invalid tensor has not arrived.",
    "ranks_not_heard": "Some ranks have not reported this step, and one may have been first.",
    "received": "This rank only received the values, and the rank that made them is not known.",
    "blind_spot": "The tensor named is the first that could be seen, and may not be the first.",
}


def early_warning(job: Json) -> str:
    """What may overflow soon in a job that is still finite, or nothing."""
    if growth := (job["training"] or {}).get("growth"):
        return _growth_in_words(growth)
    is_low = job["headroom"] and job["headroom"]["is_low"]
    return _headroom_in_words(job["headroom"]) if is_low else ""


def headline(job: Json) -> str:
    """The sentence for a job in a list."""
    if not (summary := job["summary"]):
        slowest = next(map(_straggler_in_words, job.get("stragglers", ())), "")
        return ending(job) or early_warning(job) or slowest or next(earlier_endings(job), "")
    if job.get("earlier_run"):
        when = to_the_minute(job["incident_seen"])
        return f"{ending(job)} In an earlier run, {when}: {summary}".strip()
    return str(summary)


def occasion(incident: Json) -> str:
    """When an incident began, and in which run of its job."""
    run = ", an earlier run" if incident.get("earlier_run") else ""
    return f"{to_the_minute(incident['first_seen'])}, {attempt_in_words(incident['attempt'])}{run}"


def _straggler_in_words(straggler: Json) -> str:
    rank, gpu = straggler["rank"], straggler["gpu_uuid"]
    name = gpu if rank is None else f"Rank {rank}"
    machine = ", ".join(filter(None, (straggler["node"], None if rank is None else gpu)))
    what = "kernels take" if straggler["measure"] == "kernels" else "own part of a step takes"
    return (
        f"{name} ({machine}) is steadily slower than its {counted(straggler['peers'], 'peer')} at "
        f"the same work: its {what} {straggler['ratio']:.2f} times as long."
    )


def _growth_in_words(growth: Json) -> str:
    place, steps = growth["tensor"], max(1, growth["step"] - growth["since_step"])
    if place.startswith("output") and layer(growth):
        place = f"{place} of {layer(growth)}"
    elif " " not in place and not place.startswith("output"):
        place = f"weight {place}"
    rank = "" if growth["rank"] is None else f" on rank {growth['rank']}"
    rate = growth["ratio"] ** (1 / steps) - 1
    return (
        f"The {place} has grown {growth['ratio']:.3g} times{rank}, from {growth['usual']:.3g} at "
        f"step {growth['since_step']} to {growth['abs_max']:.3g} at step {growth['step']}, "
        f"which is {rate:.1%} a step."
    )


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
    counting = _COUNTING.get(origin["step_source"], "")
    when = "" if origin["step"] is None else f", {step_of(origin)}{counting}"
    yield "Began", f"{who(origin)}{machine and f' ({machine})'}{when}"
    if (seconds := origin.get("unix_time")) is not None and seconds < _LAST_TIME:
        time = datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        updates = origin["optimizer_steps"]
        count = f", after {counted(updates, 'optimizer step')} of this process" if updates else ""
        yield "Began", f"at {time}{count}"
    if origin["tensor"] or origin["module"]:
        model = f", in {origin['model']}" if origin["model"] and origin["module"] else ""
        yield "Began", _tensor(origin) + model
    if origin["op"]:
        line = f" at {origin['file']}:{origin['line']}" if origin["file"] else ""
        yield "Began", f"{origin['op']}{line}"
    if origin.get("batch_rows"):
        yield "Batch", f"{origin['batch_rows']} returned NaN or +Inf"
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
    yield from (("GPU", text) for text in gpu_in_words(incident))
    if capture := origin.get("capture"):
        yield "Capture", f"{capture} on {origin['node']}"
    if incident["last_clean_step"] is not None:
        yield "Last clean", step_of(origin | {"step": incident["last_clean_step"]})
    steps = incident.get("lead_up", [])
    for step in steps[: max(0, len(steps) - _STEPS_SHOWN + 1)][:1] + steps[1 - _STEPS_SHOWN :]:
        values = (
            f"{k.replace('_', ' ')} {v:.4g}"
            for k, v in step.items()
            if k != "step" and v is not None
        )
        yield "Before", f"step {step['step']}: {', '.join(values) or 'nothing was measured'}"
    yield from (("What to do", text) for text in advice(incident))


def notes(report: Json) -> Iterator[tuple[str, str]]:
    training, headroom = report["training"] or {}, report["headroom"]
    for text in filter(None, (ending(report), *earlier_endings(report))):
        yield "Outcome", text
    if headroom and headroom["is_low"]:
        yield "Headroom", f"Low: {_headroom_in_words(headroom)}"
    if growth := training.get("growth"):
        yield "Warning", _growth_in_words(growth)
    for straggler in report.get("stragglers", ()):
        yield "Straggler", _straggler_in_words(straggler)
    if training.get("skipped_steps"):
        yield "Skipped", f"{counted(training['skipped_steps'], 'step')}, for non-finite gradients"
    for text in harmless_values(report) if not report["incidents"] else ():
        yield "Counted", text
    for note in training.get("blind_spots", ()):
        yield "Blind spot", note
