"""One side of a comparison, from a capture or from a job's reports."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Run:
    roofline: Json
    invalid: Counter[tuple[str, str, str]]  # by "metric" or "phase", its name, and the kind
    records: Mapping[str, int]  # in which those were counted, by "metric" or "phase"
    times: Mapping[str, Sequence[float]] = field(default_factory=dict)  # of the first launches


def run_of_job(roofline: Json, incidents: Json) -> Run:
    invalid = count_invalid("metric", incidents["invalid_values"])
    invalid += count_invalid("phase", incidents["tensor_invalid_values"])
    return Run(
        roofline, invalid, {"metric": incidents["records"], "phase": incidents["tensor_records"]}
    )


def count_invalid(key: str, rows: Sequence[Json]) -> Counter[tuple[str, str, str]]:
    counts: Counter[tuple[str, str, str]] = Counter()
    for row in rows:
        counts[key, str(row[key]), row["kind"]] += int(row["count"])
    return +counts
