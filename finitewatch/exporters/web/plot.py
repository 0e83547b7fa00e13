"""The data and captions from which static/roofline.js draws a roofline."""

import zlib

from finitewatch.reports.roofline import captions
from finitewatch.reports.roofline.bounds import ranked
from finitewatch.reports.roofline.captions import LEVEL_NAMES, Json
from finitewatch.reports.roofline.verdicts import bound_in_brief, bound_in_words

_NAME_CHARS, _NAMES_PER_REASON, _REASONS = 400, 3, 8


def plot_of(report: Json) -> Json:
    kernels, ceilings = ranked(report), report["ceilings"]
    roof = "No roof is known for this machine; “finitewatch ceilings” measures one."
    if ceilings:
        roof = f"Roof: {ceilings['origin'] or 'as declared'}."
    notes = [captions.provenance(report), roof, captions.coverage(report)]
    if any(point["above_roof"] for kernel in kernels for point in kernel["levels"].values()):
        notes.append("A point with a red edge is above its roof.")
    return {
        "launches": report["window"]["launches"],
        "summary": report["summary"],
        "levels": LEVEL_NAMES,
        "bandwidth": ceilings.get("bandwidth", {}),
        "compute": ceilings.get("compute", {}),
        "kernels": list(map(_kernel, kernels)),
        "notes": " ".join(filter(None, notes)),
        "excluded": [_excluded(*each) for each in captions.exclusions(kernels)[:_REASONS]],
    }


def _kernel(kernel: Json) -> Json:
    points = {level: point for level, point in kernel["levels"].items() if not point["excluded"]}
    facts = [
        captions.counted(kernel["launches"], "launch", "launches"),
        kernel["mean_seconds"] and f"{captions.duration(kernel['mean_seconds'])} each",
        captions.work(kernel).strip("-"),
        kernel["precision"],
    ]
    if kernel["measured_share"]:
        facts.append(f"{captions.percent(kernel['measured_share'])} of its time measured")
    if any(kernel["pipe_use"].values()):
        facts.append(f"pipes: {captions.pipe_use(kernel)}")
    bound, saved = bound_in_words(kernel), captions.duration(kernel["seconds_saved"])
    gain = f" Reaching it would save {saved}." * bool(kernel["seconds_saved"])
    return {
        "key": zlib.crc32(kernel["kernel"].encode()),  # two long names may be shortened alike
        "name": captions.shorten(kernel["kernel"], _NAME_CHARS),
        "cells": [
            captions.shorten(kernel["kernel"], 70),
            captions.percent(kernel["time_share"]),
            bound_in_brief(kernel),
            captions.percent(kernel["roof_share"]),
            saved,
        ],
        "rate": kernel["flop_rate"],
        "share": kernel["time_share"] or 0.0,
        "precision": kernel["precision"],
        "roof": kernel["bound"] and kernel["nearest_roof"],
        "facts": f"{bound[0].upper()}{bound[1:]}.{gain} {', '.join(filter(None, facts))}.",
        "above": [level for level, point in points.items() if point["above_roof"]],
        "intensity": {level: point["intensity"] for level, point in points.items()},
    }


def _excluded(reason: str, levels: str, names: list[str]) -> str:
    shown = ", ".join(captions.shorten(name, 60) for name in names[:_NAMES_PER_REASON])
    more = f" and {len(names) - _NAMES_PER_REASON:,} more" if names[_NAMES_PER_REASON:] else ""
    return f"No {levels} point for {shown}{more}: {reason}."
