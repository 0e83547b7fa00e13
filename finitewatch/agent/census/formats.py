"""The bit layouts of floating-point formats, for some of which NumPy is slow or has no type."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Format:
    """`specials` says where the non-finite values are:

    ieee  the top exponent holds the infinities and the NaNs
    fn    no infinity; the largest magnitude is NaN
    fnuz  no infinity; what would be -0 is NaN
    fnu   no infinity and no sign; the largest pattern is NaN
    """

    name: str
    bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "fn", "fnuz", "fnu"] = "ieee"

    @cached_property
    def magnitude_mask(self) -> int:
        return (1 << (self.bits - (self.specials != "fnu"))) - 1

    @cached_property
    def largest_finite(self) -> int:
        """Magnitudes sort as their bits do, so every larger magnitude is NaN or Inf."""
        if self.specials == "ieee":
            return self.magnitude_mask - (1 << self.mantissa_bits)
        return self.magnitude_mask - (self.specials != "fnuz")

    @cached_property
    def max(self) -> float:
        return self.value(self.largest_finite)

    @cached_property
    def unsigned(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype(f"u{self.bits // 8}")

    @cached_property
    def signed(self) -> np.dtype[np.signedinteger]:
        return np.dtype(f"i{self.bits // 8}")

    @cached_property
    def floating(self) -> np.dtype[np.floating]:
        return np.dtype(self.name)

    @cached_property
    def infinities(self) -> NDArray[np.unsignedinteger]:
        """The bits of +Inf and -Inf."""
        first = self.largest_finite + 1
        return np.array([first, first + self.magnitude_mask + 1], self.unsigned)

    @cached_property
    def table(self) -> NDArray[np.float64]:
        """Every value of an 8-bit format."""
        return np.array([self.value(pattern) for pattern in range(256)])

    def value(self, pattern: int) -> float:
        magnitude = pattern & self.magnitude_mask
        sign = -1.0 if pattern != magnitude else 1.0
        if self.specials == "fnuz" and pattern and not magnitude:
            return math.nan
        if magnitude > self.largest_finite:
            is_infinite = self.specials == "ieee" and magnitude == self.largest_finite + 1
            return sign * math.inf if is_infinite else math.nan
        exponent, fraction = divmod(magnitude, 1 << self.mantissa_bits)
        if exponent or self.specials == "fnu":
            fraction += 1 << self.mantissa_bits
        else:
            exponent = 1
        return sign * math.ldexp(fraction, exponent - self.bias - self.mantissa_bits)


FORMATS = {
    each.name: each
    for each in (
        Format("float64", 64, 52, 1023),
        Format("float32", 32, 23, 127),
        Format("float16", 16, 10, 15),
        Format("bfloat16", 16, 7, 127),
        Format("float8_e5m2", 8, 2, 15),
        Format("float8_e4m3", 8, 3, 7),
        Format("float8_e3m4", 8, 4, 3),
        Format("float8_e4m3fn", 8, 3, 7, "fn"),
        Format("float8_e5m2fnuz", 8, 2, 16, "fnuz"),
        Format("float8_e4m3fnuz", 8, 3, 8, "fnuz"),
        Format("float8_e4m3b11fnuz", 8, 3, 11, "fnuz"),
        Format("float8_e8m0fnu", 8, 0, 127, "fnu"),
    )
}
COMPLEX_PARTS = {
    "complex32": FORMATS["float16"],
    "complex64": FORMATS["float32"],
    "complex128": FORMATS["float64"],
}
