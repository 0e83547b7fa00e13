"""The words that go with a roofline, in pictures and in tables."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

Json = Mapping[str, Any]

LEVEL_NAMES = {"dram": "DRAM", "l2": "L2", "l1": "L1", "lds": "LDS"}
_BOILERPLATE = re.compile(
    r"^void | ?(\[clone \.kd\]|\(\.kd\)|\.kd)$|\b\w+::|\(anonymous namespace\)::"
)
_PARAMETERS = re.compile(r"\([^()]*\)$")
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def printable(text: str) -> str:
    """Escapes control characters, so that a job's text cannot control a terminal or break SVG."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(name: str, width: int) -> str:
    """Removes C++ boilerplate first, then the parameter list, and then the middle."""
    if len(name) > width:
        name = _BOILERPLATE.sub("", name[:4096]) or name
    if len(name) > width and name.endswith(")"):
        name = _PARAMETERS.sub("", name) or name
    name = name if len(name) <= 4 * width else name[: 2 * width] + name[-2 * width :]
    name = printable(name)
    tail = width // 3
    return name if len(name) <= width else f"{name[: width - tail - 1]}…{name[-tail:]}"


def scaled(value: float | None, unit: str) -> str:
    if value is None:
        return "-"
    step = int(math.log10(float(f"{value:.3g}")) // 3) if 1 <= value < 1e21 else 0
    step = min(step, len(_PREFIXES) - 1)
    return f"{value / 1000**step:.3g} {_PREFIXES[step]}{unit}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def provenance(report: Json) -> str:
    def sources(key: str) -> str:
        return "/".join(sorted({k[key] for k in report["kernels"] if k[key]})) or "unstated"

    window = report["window"]
    if not window["launches"]:
        return "No kernel records."
    times = [window[end][:19].replace("T", " ") for end in ("start", "end") if window[end]]
    span = f", {' to '.join(times)} UTC" if times else ""
    return (
        f"{counted(window['launches'], 'launch', 'launches')} of "
        f"{counted(len(report['kernels']), 'kernel')}{span}. "
        f"FLOPs {sources('flops_source')}, bytes {sources('bytes_source')}, "
        f"{sources('time_source')} time."
    )


def coverage(report: Json) -> str:
    shares = report.get("coverage") or {}
    drawn, profiled = shares.get("drawn_share"), shares.get("profiled_share")
    if drawn is None:
        return ""
    sampled = "" if profiled is None else f", sampled from {profiled:.1%} of the job's time"
    return f"The points cover {drawn:.0%} of the recorded kernel time{sampled}."


def exclusions(kernels: Sequence[Json]) -> list[tuple[str, str, list[str]]]:
    """Reason, levels and kernel names of the points that cannot be drawn, invalid ones first."""
    groups: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
    for kernel in kernels:
        levels: dict[tuple[bool, str], list[str]] = defaultdict(list)
        for level, point in kernel["levels"].items():
            if point["excluded"]:
                is_routine = not point["excluded"].startswith("invalid")
                levels[is_routine, point["reason"]].append(LEVEL_NAMES[level])
        for key, names in levels.items():
            groups[(*key, ", ".join(names))].append(kernel["kernel"])
    return [(reason, levels, names) for (_, reason, levels), names in sorted(groups.items())]


def intensity(point: Json) -> str:
    return "-" if point["intensity"] is None else f"{point['intensity']:.3g}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}" if 0 < share < 0.1 else f"{min(share, 1e4):.0%}"


def dram_rate(kernel: Json) -> str:
    moved, seconds = kernel["levels"].get("dram", {}).get("mean_bytes"), kernel["mean_seconds"]
    return scaled(moved / seconds if moved is not None and seconds else None, "B/s")


def work(kernel: Json) -> str:
    """The rate of FLOPs or else of bytes. Without a time, their amount in one launch."""
    moved = kernel["levels"].get("dram", {}).get("mean_bytes")
    if not kernel["mean_seconds"]:
        return scaled(kernel["mean_flops"], "FLOP") if kernel["mean_flops"] else scaled(moved, "B")
    return scaled(kernel["flop_rate"], "FLOP/s") if kernel["flop_rate"] else dram_rate(kernel)


def pipe_use(kernel: Json) -> str:
    return ", ".join(f"{pipe} {use:.0%}" for pipe, use in kernel["pipe_use"].items() if use) or "-"
