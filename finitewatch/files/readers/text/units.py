"""Units of time and size, as profilers and people spell them."""

import re

_TIMES = {
    1: "ns nsec nsecond nanosec nanosecond",
    10**3: "us usec usecond microsec microsecond",
    10**6: "ms msec msecond millisec millisecond",
    10**9: "s sec second",
}
_NANOSECONDS = {
    spelling: size for size, spellings in _TIMES.items() for spelling in spellings.split()
}
_PREFIXES = "kmgtp"


def nanoseconds_in(unit: str) -> int | None:
    unit = re.sub("^[\u00b5\u03bc]", "u", unit.lower())
    return _NANOSECONDS.get(unit) or _NANOSECONDS.get(re.sub("(?<=ec|nd)s$", "", unit))


def bytes_in(unit: str) -> int | None:
    """A prefix is a power of 1000, or of 1024 as in MiB."""
    return multiple_of("bytes?|b", unit)


def multiple_of(base: str, unit: str) -> int | None:
    """For example 1000 for `kHz`, if the pattern `base` is `hz`."""
    found = re.fullmatch(rf"(?:([{_PREFIXES}])(i)?)?(?:{base})", unit.lower())
    if found is None:
        return None
    return int((1024 if found[2] else 1000) ** (_PREFIXES.index(found[1]) + 1)) if found[1] else 1
