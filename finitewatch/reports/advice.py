"""What to do about an incident, as far as its evidence says."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from finitewatch.protocol.tensor_records import KnownCause
from finitewatch.stages.incidents.summary import step_of, who

Json = Mapping[str, Any]

_SCAN = "`finitewatch scan` tells whether a checkpoint is finite."
_BY_CAUSE: dict[str, str] = {
    KnownCause.BAD_FROM_START: (
        "{parameter} held NaN or Inf before its first use, from initialisation or loading. Look "
        "for a key that the checkpoint lacks, for memory that was never written, and at the code "
        "that initialises it."
    ),
    KnownCause.UNTRAINED_WEIGHT: (
        "Look at the code that writes {parameter}, such as the update of a moving average, and at "
        "whether its dtype can hold the values."
    ),
    KnownCause.CHANGED_GRADIENTS: (
        "The gradients were finite after the backward pass, and not when the optimizer ran. Look "
        "at the code between the two, such as gradient clipping: a norm can overflow or be 0 "
        "although every gradient is finite."
    ),
    KnownCause.GRADIENT_NORM: (
        "Every gradient was finite, but their norm overflowed in clipping, which then sets them "
        "all to 0. Look at why they are so large, and keep them in float32."
    ),
    KnownCause.UNWRITTEN_CACHE: (
        "That module has a tensor that holds NaN in healthy calls too, as the unwritten slots "
        "of a cache do. Check which slots it reads, and fill the cache with zeros."
    ),
}


def advice(incident: Json) -> Iterator[str]:
    origin = incident["origin"]
    if first := _first_action(incident):
        yield first
    if likely := _likely_cause(origin):
        yield likely
    is_step = incident["reason"] == "divergence" and origin["step_source"] != "call"
    is_explained = origin["op"] or origin.get("note") or origin["cause"] in _BY_CAUSE
    if capture := origin.get("capture"):
        command = f"finitewatch replay {shlex.quote(capture)} -- COMMAND..."
        yield f"To run the step again and see whether it recurs: {command}"
    elif is_step and origin["tensor"] and not is_explained and origin["phase"] != "input":
        steps = f"{origin['step'] - 1}-{origin['step']}" if origin["step"] else "0"
        yield f"For the operator and the line, run it again with --deep-steps {steps}."


def _first_action(incident: Json) -> str | None:
    origin, clean = incident["origin"], incident["last_clean_step"]
    stop = "Stop the job: it cannot recover. " if incident["state"] == "open" else ""
    if origin["cause"] == KnownCause.BAD_FROM_START:
        stop = stop if incident["weights_damaged"] else ""
        return f"{stop}Every checkpoint saved since has the bad weight, so mend it first; {_SCAN}"
    if incident["state"] == "recovered":
        return "Nothing tonight: the job has recovered."
    if origin["cause"] == KnownCause.UNTRAINED_WEIGHT:
        return f"The optimizer did not make this value, but later checkpoints may hold it; {_SCAN}"
    if incident["weights_damaged"] and clean is None:
        return f"{stop}Start afresh; {_SCAN}"
    if incident["weights_damaged"]:
        return f"{stop}Resume from a checkpoint of step {clean} or earlier; {_SCAN}"
    is_training = incident["reason"] == "divergence" and origin["step_source"] != "call"
    if is_training and incident["severity"] == "critical":
        return "The job has stopped learning, but its weights are finite and worth saving."
    return None


def _likely_cause(origin: Json) -> str | None:
    phase, cause, is_half = origin["phase"], origin["cause"], origin["dtype"] == "float16"
    if origin["metric"]:
        return "The job's quarantined records have every value, with its kernel and cause."
    if cause in _BY_CAUSE:
        return _BY_CAUSE[cause].format(parameter=origin.get("parameter"))
    if origin["tensor"] is None or {"received", "blind_spot"}.intersection(origin["doubts"]):
        return None
    if phase == "input":
        return f"Look at the data that {who(origin)} loaded for {step_of(origin)}."
    if phase == "optimizer":
        return f"The gradients were finite. {_about_the_update(cause, is_half)}"
    is_infinite = not origin["nan"]
    if is_half and (is_infinite or cause == KnownCause.OVERFLOW):
        return "That is likely a float16 overflow, past 65,504. Use bfloat16 or float32 there."
    if cause == KnownCause.OVERFLOW:
        return "That is an overflow. Look at how large the module's inputs and weights have become."
    if phase == "backward":
        return "Look for sqrt, log, pow or a norm at 0: their values are finite, their slopes not."
    if phase == "loss":
        return "The model's outputs were fine. Look at the labels, and for log(0) or x/0."
    if is_infinite:
        return "Look for an overflow, as in exp or a large product, and for a division by 0."
    return (
        "Look for 0/0, log or sqrt of a negative number, an overflow, or a row that is all masked."
    )


def _about_the_update(cause: str | None, is_half: bool) -> str:
    if cause != KnownCause.UPDATE_WITH_EPS:
        return "Check the learning rate" + (
            ", and keep the weights in float32." if is_half else "."
        )
    if is_half:
        return "Adam's default eps is 0 in float16: keep the weights in float32."
    return "Check the learning rate and eps."
