"""A roofline report for a terminal or a spreadsheet."""

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from finitewatch.cli import terminal
from finitewatch.reports.roofline import captions
from finitewatch.reports.roofline.bounds import ranked
from finitewatch.reports.roofline.captions import LEVEL_NAMES, Json
from finitewatch.reports.roofline.verdicts import bound_in_brief

_LEAST_NAME_WIDTH = 30
_OF_KERNEL = ("kernel", "launches", "mean_seconds", "mean_flops", "flop_rate", "precision")
_SOURCES = ("flops_source", "bytes_source", "time_source")
_OF_POINT = ("mean_bytes", "intensity", "roof", "above_roof", "excluded")
_OF_BOUND = ("rank", "time_share", "bound", "nearest_roof", "roof_share", "seconds_saved")


def print_roofline(report: Json) -> None:
    kernels, width = ranked(report), terminal.width()
    levels = [
        level
        for level in LEVEL_NAMES
        if any(k["levels"].get(level, {}).get("intensity") is not None for k in kernels)
    ]
    columns = {"of time": _of("time_share", captions.percent), "bound": bound_in_brief}
    columns |= {
        "of roof": _of("roof_share", captions.percent),
        "saves": _of("seconds_saved", captions.duration),
    }
    more = {"mean time": _of("mean_seconds", captions.duration), "rate": captions.work}
    more |= {"launches": _of("launches", "{:,}".format)}
    more |= {f"{LEVEL_NAMES[level]} F/B": partial(_intensity, level) for level in levels}
    cells = {
        title: [cell(kernel) for kernel in kernels] for title, cell in (columns | more).items()
    }
    # A narrow terminal gets the first columns. One that says nothing is left out.
    shown = {}
    for title, texts in cells.items():
        needed = max(map(len, [title, *texts])) + 2
        if set(texts) != {"-"} and (title in columns or width - needed >= _LEAST_NAME_WIDTH):
            shown[title], width = texts, width - needed
    names = [captions.shorten(kernel["kernel"], max(16, width - 1)) for kernel in kernels]
    if report["summary"]:
        print(textwrap.fill(report["summary"], min(terminal.width(), 100)), end="\n\n")
    terminal.print_table(
        ["kernel", *shown], zip(names, *shown.values(), strict=True), numbers=list(shown)
    )
    if sampled := [kernel for kernel in kernels if kernel.get("measured_share") is not None]:
        _print_counters(sampled)
    terminal.say(captions.provenance(report).replace("UTC. ", "UTC.\n") + " F/B: FLOPs per byte.")
    if coverage := captions.coverage(report):
        terminal.say(coverage)
    counted = [set(k["missing_precisions"]) for k in kernels if k["mean_flops"] is not None]
    if missing := sorted(set().union(*counted)):
        terminal.say(f"Not counted, so FLOPs may be too low: {', '.join(missing)}.")
    if report["ceilings"]:
        terminal.say(f"Roof: {report['ceilings']['origin'] or 'as declared'}.")
    if any(point["above_roof"] for kernel in kernels for point in kernel["levels"].values()):
        terminal.say("Above 100%: the roof was measured low, or the bytes came from a cache.")
    for reason, where, names in captions.exclusions(kernels):
        terminal.say(f"No point for {where} of {captions.counted(len(names), 'kernel')}: {reason}.")


def _of(key: str, spell: Callable[[Any], str]) -> Callable[[Json], str]:
    return lambda kernel: spell(kernel[key])


def _intensity(level: str, kernel: Json) -> str:
    return captions.intensity(kernel["levels"][level])


def _print_counters(kernels: Sequence[Json]) -> None:
    print()
    terminal.print_table(
        ["kernel", "time measured", "DRAM", "pipe use"],
        (
            [
                captions.shorten(kernel["kernel"], max(16, terminal.width() - 62)),
                captions.percent(kernel["measured_share"]),
                captions.dram_rate(kernel) if kernel["bytes_source"] == "measured" else "-",
                captions.pipe_use(kernel),
            ]
            for kernel in kernels
        ),
        numbers=["time measured", "DRAM"],
    )


def print_roofline_csv(report: Json) -> None:
    terminal.print_csv(
        [*_OF_KERNEL, *_SOURCES, "level", *_OF_POINT, *_OF_BOUND],
        (
            [
                *(kernel[key] for key in _OF_KERNEL + _SOURCES),
                level,
                *(point[k] for k in _OF_POINT),
                *(kernel[key] for key in _OF_BOUND),
            ]
            for kernel in report["kernels"]
            for level, point in kernel["levels"].items()
        ),
    )
