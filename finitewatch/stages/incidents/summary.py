"""An incident in one sentence.

The sentence is also a label's value, so it holds no count that changes while the incident lasts.
"""

from collections.abc import Mapping
from typing import Any

from finitewatch.protocol.spelling import spell_counts
from finitewatch.protocol.tensor_records import KnownCause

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
    "invalid_output": "it reached the model's output",
    "invalid_records": "too few records are affected to page",
}
_BEFORE_THE_UPDATE = (KnownCause.CHANGED_GRADIENTS, KnownCause.GRADIENT_NORM)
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
    when = "" if origin["step"] is None else f" at {step_of(origin)}"
    if origin["metric"] is not None:
        verb = _CAUSES.get(origin["cause"], "arrived as NaN or Inf")
        event = f"{origin['metric']!r:.80} {verb} in kernel {origin['kernel']!r:.100}"
    else:
        event = f"{counts_of(origin) or 'NaN or Inf'} appeared {where(origin)}".strip()
    if origin["cause"] == KnownCause.BAD_FROM_START:
        event += f", which reads {origin['parameter']}, a weight that was made or loaded invalid"
    if origin["batch_rows"]:
        event += f", for batch {origin['batch_rows']}"
    doubt = "" if origin["certain"] else " (origin uncertain)"
    return f"On {who(origin)}{when}, {event}{doubt}; {outcome}."


def step_of(origin: Json) -> str:
    return f"{'call' if origin['step_source'] == 'call' else 'step'} {origin['step']}"


def who(origin: Json) -> str:
    return f"node {origin['node']}" if origin["rank"] is None else f"rank {origin['rank']}"


def counts_of(origin: Json) -> str:
    return spell_counts(origin["nan"] or 0, origin["posinf"] or 0, origin["neginf"] or 0)


def where(origin: Json) -> str:
    phase, tensor, module = origin["phase"], origin["tensor"], layer(origin)
    if phase is None:
        return ""
    if tensor is None:
        return f"in the observed tensor {origin['module']!r:.100}"
    if phase == "input" or "blind_spot" in origin.get("doubts", ()):
        return f"in the {tensor}"
    if origin.get("cause") in _BEFORE_THE_UPDATE:
        return f"in the {tensor}, between the backward pass and the optimizer's update"
    if origin.get("cause") == KnownCause.UNTRAINED_WEIGHT:
        return f"in {tensor}, a weight that no optimizer trains"
    if phase == "optimizer":
        return f"in {tensor} after the optimizer's update"
    if module is None and origin.get("parameter") and phase != "loss":  # JAX may name no module
        return f"in the {phase} pass, and reached {origin['parameter']}"
    if module is None:
        stage = {"loss": "computation of the loss", "backward": "backward pass"}.get(phase)
        return f"in the {stage}, outside any module" if stage else "between modules"
    return f"in the {'backward' if phase == 'backward' else 'forward'} pass of {module}"


def layer(origin: Json) -> str | None:
    if origin["module"] is None:
        return None
    kind = f" ({origin['module_type']})" if origin["module_type"] else ""
    return f"{origin['module'] or 'the model itself'}{kind}"
