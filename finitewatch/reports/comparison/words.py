"""A comparison's sentences and table cells, for a terminal and for a page."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from finitewatch.reports.comparison.noise import ASSUMED_SECONDS, ASSUMED_SHARE
from finitewatch.reports.roofline.captions import Json, counted, duration, shorten

KERNEL_HEADERS = ("kernel", "change", "noise", "before", "after", "launches", "adds")
INVALID_HEADERS = ("invalid values in", "kind", "change", "before", "after")
_KINDS = {"nan": "NaN", "posinf": "+Inf", "neginf": "-Inf", "out_of_range": "out of range"}


class Row(NamedTuple):
    change: str | None
    cells: list[str]


def summary(report: Json) -> str:
    changed, others = report["kernels"], report["unchanged"]
    counts = Counter(kernel["change"] for kernel in changed)
    parts = [f"{counts[key]:,} {key}" for key in ("slower", "faster", "new", "gone") if counts[key]]
    compared = sum(kernel["ratio"] is not None for kernel in (*changed, *others))
    if parts:
        first = changed[0]
        sentences = [f"Of {counted(len(changed) + len(others), 'kernel')}: {', '.join(parts)}."]
        if first["seconds_added"]:
            added = f"{_change(first)}, {_signed(first['seconds_added'])} over its launches"
            sentences.append(f"The largest change is {shorten(first['kernel'], 60)}: {added}.")
    elif compared:
        sentences = [f"No change beyond the noise in {counted(compared, 'kernel')}."]
    else:
        sentences = ["No kernel has a time in both runs, so none can be compared."]
    if uncertain := sum(kernel["is_uncertain"] for kernel in others):
        sentences.append(f"The times of {counted(uncertain, 'kernel')} vary too much to tell.")
    if invalid := report["invalid_values"]:
        sentences.append(f"{counted(len(invalid), 'count')} of invalid values changed.")
    return " ".join(sentences)


def totals(report: Json) -> str:
    return " ".join(_totals(side, report[side]) for side in ("before", "after"))


def _totals(side: str, run: Json) -> str:
    launches, name = counted(run["launches"], "launch", "launches"), shorten(run["name"], 80)
    return f"{side.capitalize()}, {name}: {launches} in {duration(run['seconds'])}."


def worth_showing(report: Json) -> list[Json]:
    return [*report["kernels"], *(each for each in report["unchanged"] if each["is_uncertain"])]


def about_noise(report: Json) -> str:
    return (
        "A change counts if it passes the noise: the 99% interval from the launches' own times, "
        f"and at least {100 * report['threshold']:.3g}%. A * marks times that show no noise, such "
        f"as that of a single launch. There, {ASSUMED_SHARE:.0%} or {duration(ASSUMED_SECONDS)} "
        "is assumed."
    )


def kernel_rows(kernels: Iterable[Json], name_width: int) -> list[Row]:
    rows = []
    for kernel in kernels:
        sides = [kernel["before"] or {}, kernel["after"] or {}]
        launches = dict.fromkeys(f"{side.get('launches', 0):,}" for side in sides)
        mark = "*" * (kernel["noise_source"] == "assumed")
        cells = [
            shorten(kernel["kernel"], name_width),
            _change(kernel),
            "-" if kernel["noise"] is None else f"±{min(kernel['noise'], 1e4):.0%}{mark}",
            *(duration(side.get("mean_seconds")) for side in sides),
            " → ".join(launches),
            _signed(kernel["seconds_added"]),
        ]
        rows.append(Row(kernel["change"], cells))
    return rows


def invalid_rows(report: Json) -> list[Row]:
    return [
        Row(
            each["change"],
            [
                shorten(each["metric"] or f"tensors ({each['phase']})", 80),
                _KINDS.get(each["kind"], each["kind"]),
                each["change"],
                *(f"{each[side]:,}" for side in ("before", "after")),
            ],
        )
        for each in report["invalid_values"]
    ]


def _change(kernel: Json) -> str:
    if kernel["ratio"] is None:
        return str(kernel["change"] or "no time")
    word = kernel["change"] or "uncertain" * kernel["is_uncertain"]
    return f"{word} {min(kernel['ratio'], 1e6) - 1:+.0%}".strip()


def _signed(seconds: float | None) -> str:
    return f"{'-' if seconds < 0 else '+'}{duration(abs(seconds))}" if seconds else "-"
