"""An incident in one sentence. It holds no running count, since it is also a label's value."""

from collections.abc import Mapping
from typing import Any

from finitewatch.protocol.spelling import spell_counts

Json = Mapping[str, Any]

_OUTCOMES = {
    "damaged_weights": "weights or buffers are damaged",
    "job_died": "the job died on it",
    "loss_stays_invalid": "the loss stays non-finite",
    "steps_keep_being_skipped": "every step is being skipped",
    "loss_scale_collapsed": "the loss scale has collapsed",
    "invalid_loss": "the loss was not finite",
    "burst": "that became a burst",
    "imported": "it comes from an imported file",
    "derived_rise": "it used to be finite",
    "invalid_records": "too few records are affected to page",
}
_CAUSES = {
    "zero_division": "divided by zero",
    "domain": "left its domain",
    "overflow": "overflowed",
}


def summarise(incident: Json) -> str:
    origin = incident["origin"]
    outcome = _OUTCOMES[incident["evidence"][0]]
    if incident["state"] == "recovered":
        outcome = "the job has recovered"
    when = "" if origin["step"] is None else f" at step {origin['step']}"
    if origin["metric"] is not None:
        verb = _CAUSES.get(origin["cause"], "arrived as NaN or Inf")
        event = f"{origin['metric']!r:.80} {verb} in kernel {origin['kernel']!r:.100}"
    else:
        event = f"{counts_of(origin) or 'NaN or Inf'} appeared {where(origin)}".strip()
    doubt = "" if origin["certain"] else " (origin uncertain)"
    return f"On {who(origin)}{when}, {event}{doubt}; {outcome}."


def who(site: Json) -> str:
    return f"node {site['node']}" if site["rank"] is None else f"rank {site['rank']}"


def counts_of(site: Json) -> str:
    return spell_counts(site["nan"] or 0, site["posinf"] or 0, site["neginf"] or 0)


def where(site: Json) -> str:
    phase, tensor, module = site["phase"], site["tensor"], layer(site)
    if phase is None:
        return ""
    if tensor is None:
        return f"in the observed tensor {site['module']!r:.100}"
    if phase == "input" or "blind_spot" in site.get("doubts", ()):
        return f"in the {tensor}"
    if phase == "optimizer":
        return f"in {tensor} after the optimizer's update"
    if module is None:
        stage = {"loss": "computation of the loss", "backward": "backward pass"}.get(phase)
        return f"in the {stage}, outside any module" if stage else "between modules"
    return f"in the {'backward' if phase == 'backward' else 'forward'} pass of {module}"


def layer(site: Json) -> str | None:
    if site["module"] is None:
        return None
    kind = f" ({site['module_type']})" if site["module_type"] else ""
    return f"{site['module'] or 'the model itself'}{kind}"
