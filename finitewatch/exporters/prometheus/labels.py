"""Turns names from jobs into label values.

Two names must never get the same value, because a duplicate series fails the whole scrape. A name
that is too long, unprintable or reserved becomes its prefix and a hash: `gemm<float,~3f9a1c0b7d2e`.
"""

import hashlib
import re

OTHER = "other"
KERNEL_CHARS = 100
_NAME_CHARS = 256
_SHORTENED = re.compile(r"~[0-9a-f]{12}$")


def digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def optional_label(value: object) -> str:
    """An unknown value becomes empty, which Prometheus treats as a missing label."""
    if value is None or value == "":
        return ""
    return str(value).lower() if isinstance(value, bool) else label(str(value))


def without_digest(value: str) -> str:
    """The beginning of the name, if `value` is a shortened one."""
    return _SHORTENED.sub("", value)


def _is_shortened(name: str) -> bool:
    return "~" in name and bool(_SHORTENED.search(name))


def label(name: str | None, max_chars: int = _NAME_CHARS) -> str:
    """None is the name of the row that sums up everything beyond a series cap."""
    if name is None:
        return OTHER
    is_plain = name.isprintable() and name not in ("", OTHER) and not _is_shortened(name)
    if is_plain and len(name) <= max_chars:
        return name
    prefix = "".join(char if char.isprintable() else " " for char in name[: max_chars - 13])
    return f"{prefix}~{digest(name)}"
