"""Says why the invalid values of a job that has no incident need no action."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from finitewatch.protocol.spelling import spell_counts
from finitewatch.protocol.tensor_records import KINDS

Json = Mapping[str, Any]

_NAMES_SHOWN = 3
_OF_KERNELS = {
    "zero_division": "A formula divided by zero, as it does for a unit that a kernel leaves idle",
    "domain": "A formula had no result, as for the logarithm of 0",
    "overflow": "A formula overflowed",
    "sentinel": "A counter had no reading",
    "bounds": "A value was outside its declared bounds",
    "input": "The counters arrived so, and are declared as expected or come from a sampler",
}


def harmless_values(report: Json) -> Iterator[str]:
    by_phase: dict[str, Counter[str]] = defaultdict(Counter)
    for row in report["tensor_invalid_values"]:
        by_phase[row["phase"]][row["kind"]] += row["count"]
    for phase, counts in by_phase.items():
        amount = spell_counts(*(counts[kind] for kind in KINDS))
        reason = _of_tensors(phase, counts, report["training"] or {})
        yield f"{amount} in {phase} tensors, with no sign of damage. {reason}"
    by_cause = defaultdict(list)
    for row in report.get("invalid_values", ()):
        by_cause[row["cause"]].append(row)
    for cause, rows in by_cause.items():
        names = list(dict.fromkeys(row["metric"] or "others" for row in rows))
        more = f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
        yield (
            f"{sum(row['count'] for row in rows):,} in {', '.join(names[:_NAMES_SHOWN])}{more}. "
            f"{_OF_KERNELS[cause]}. They are left out of all sums and rooflines."
        )


def _of_tensors(phase: str, counts: Counter[str], training: Json) -> str:
    is_training = training.get("step") is not None
    result = "the loss and the weights stayed finite" if is_training else "no output turned invalid"
    if phase in ("backward", "optimizer") and training.get("skipped_steps"):
        cause = "A loss scaler overflows on purpose to find its scale, and those"
        cause = cause if training.get("loss_scale") else "Those"
        return f"{cause} steps were skipped, so no weight took the values."
    if not (counts["nan"] or counts["posinf"]):
        return f"-Inf alone is usually a mask, which a softmax turns into 0, and {result}."
    if phase == "input":
        return f"Such values usually mark missing data that the model masks, and {result}."
    return f"They were masked, replaced or declared as expected, and {result}."
