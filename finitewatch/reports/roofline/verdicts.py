"""What bounds a kernel, and where to look first, in words."""

from collections.abc import Sequence

from finitewatch.reports.roofline.bounds import SHORT_SECONDS, total_seconds
from finitewatch.reports.roofline.captions import (
    LEVEL_NAMES,
    Json,
    counted,
    duration,
    percent,
    shorten,
)

# In brief, and as a clause.
_DOUBTS = {
    "no_time": ("no time", "its time is unknown"),
    "too_short": ("too short", "its launches are too short to tell what bounds them"),
    "no_bytes": ("no bytes", "its bytes were not counted, so its bound is unknown"),
    "no_flops": ("no FLOPs", "its FLOPs were not counted, so its bound is unknown"),
    "no_roof": ("no roof", "no roof is known for it"),
    "integer": ("integer", "it has no floating-point work, and integer work has no roof here"),
}
_NAME_CHARS = 60
_FAR_ABOVE = 1.2
_WORTH_SAYING = 0.01  # of all time


def bound_in_brief(kernel: Json) -> str:
    if kernel["bound"] is None:
        return f"? {_DOUBTS[kernel['no_bound']][0]}"
    return str(kernel["bound"]) + f" ({_roof_name(kernel)})" * bool(kernel["nearest_roof"])


def bound_in_words(kernel: Json) -> str:
    share = f"{percent(kernel['roof_share'])} of the {_roof_name(kernel)} roof"
    if kernel["bound"] is None:
        return _DOUBTS[kernel["no_bound"]][1] + f" (it is at {share})" * bool(kernel["roof_share"])
    if kernel["roof_share"] is None:
        return "it is compute-bound, and its precision has no known roof"
    return f"it is {kernel['bound']}-bound, at {share}"


def where_to_look(kernels: Sequence[Json]) -> str:
    """`kernels` have their ranks."""
    timed = [kernel for kernel in kernels if kernel["time_share"]]
    if not timed:
        return "No kernel has a time, so none can be ranked." if kernels else ""
    best = min(timed, key=lambda kernel: kernel["rank"])
    gain = best["time_share"] * (best["seconds_saved"] or 0) / total_seconds(best)
    unknown = max((k for k in timed if k["seconds_saved"] is None), key=total_seconds, default=None)
    short = sum(kernel["time_share"] for kernel in timed if kernel["no_bound"] == "too_short")
    sentences = []
    if gain >= _WORTH_SAYING:
        sentences.append(
            f"Look first at {_its_share(best)}, and {bound_in_words(best)}. Reaching that roof "
            f"would save {duration(best['seconds_saved'])}, or {percent(gain)} of all kernel time."
        )
        if best["bound"] == "memory" and any("matrix" in p for p in best["missing_precisions"]):
            sentences.append("Some matrix FLOPs were not counted, so it may be nearer to a roof.")
    if unknown and unknown["time_share"] > gain:
        opening = "Look also at" if sentences else "Look first at"
        sentences.append(f"{opening} {_its_share(unknown)}, but {bound_in_words(unknown)}.")
    if short > max(gain, 0.2):
        sentences.append(
            f"Launches under {duration(SHORT_SECONDS)} take {percent(short)} of the time; fusing "
            "them may help."
        )
    if above := sum((kernel["roof_share"] or 0) > _FAR_ABOVE for kernel in timed):
        sentences.append(
            f"{counted(above, 'kernel is', 'kernels are')} far above the roof, so the roof is too "
            "low or the bytes came from a cache."
        )
    return " ".join(sentences) or "No kernel would save 1% of the time by reaching its roof."


def _its_share(kernel: Json) -> str:
    name = shorten(kernel["kernel"], _NAME_CHARS)
    return f"{name}: it takes {percent(kernel['time_share'])} of the time"


def _roof_name(kernel: Json) -> str:
    return LEVEL_NAMES.get(kernel["nearest_roof"]) or shorten(kernel["nearest_roof"] or "", 20)
