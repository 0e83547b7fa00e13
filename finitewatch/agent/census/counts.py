"""The results of a census."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from finitewatch.agent.census.formats import FORMATS
from finitewatch.protocol.spelling import spell_counts

_MAX_HEADROOM = 1e300
_AT_THE_LIMIT = 1.01


class Counts(NamedTuple):
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    abs_max: float = 0.0  # of the finite values; 0 if there is none

    @property
    def invalid(self) -> int:
        return self.nan + self.posinf + self.neginf

    @property
    def has_no_nan_or_posinf(self) -> bool:
        """No NaN and no +Inf, as in an attention mask."""
        return not (self.nan or self.posinf)

    def plus(self, other: "Counts") -> "Counts":
        return Counts(
            self.nan + other.nan,
            self.posinf + other.posinf,
            self.neginf + other.neginf,
            max(self.abs_max, other.abs_max),
        )


def headroom(abs_max: float, dtype: str) -> float | None:
    """How many times a magnitude can grow before it overflows.

    None for a magnitude at the limit, where masks of `finfo.min` and clamped values always are.
    Also None for fp8 tensors, which are scaled to fill their range.
    """
    form = FORMATS.get(dtype)
    if form is None or form.bits == 8 or not abs_max:
        return None
    ratio = min(form.max / abs_max, _MAX_HEADROOM)
    return ratio if ratio > _AT_THE_LIMIT else None


def spell_value(value: complex) -> str:
    text = f"{value:.6g}".replace("nan", "NaN").replace("inf", "Inf")
    return "+Inf" if text == "Inf" else text


@dataclass(frozen=True, slots=True)
class Census:
    nan: int
    posinf: int
    neginf: int
    elements: int
    abs_max: float | None  # None if no element is finite
    dtype: str
    shape: tuple[int, ...]
    first: tuple[tuple[tuple[int, ...], complex], ...] = ()  # position and value
    dump: str | None = field(default=None, repr=False)

    @property
    def invalid(self) -> int:
        return self.nan + self.posinf + self.neginf

    def __str__(self) -> str:
        size = f"{self.elements:,} element{'s' * (self.elements != 1)}"
        found = spell_counts(self.nan, self.posinf, self.neginf)
        text = f"{self.dtype}{list(self.shape)}: "
        text += (
            f"{found} in {size}" if found else f"{size}, all finite" if self.elements else "empty"
        )
        if self.abs_max is not None:
            text += f"; largest finite magnitude {self.abs_max:.6g}"
        lines = [text, *(f"  {list(place)} = {spell_value(value)}" for place, value in self.first)]
        if self.first and self.invalid > len(self.first):
            lines.append(f"  and {self.invalid - len(self.first):,} more")
        return "\n".join(lines if self.dump is None else [*lines, self.dump])


class Reading:
    """A future for the counts of one tensor, which arrive later from a GPU."""

    __slots__ = ("counts", "dtype", "place")

    def __init__(self, dtype: str, counts: Counts | None = None) -> None:
        self.dtype = dtype
        self.counts = counts  # None until the device has answered
        self.place: Any = (
            None  # until then, the `Block` and the index of the slot being counted into
        )
