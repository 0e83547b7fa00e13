"""Names from jobs as label values. Two names never share one, or the whole scrape would fail."""

import hashlib
import re

OTHER = "other"
KERNEL_CHARS = 100
_NAME_CHARS = 256
_SHORTENED = re.compile(r"~[0-9a-f]{12}$")


def digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def optional_label(value: object) -> str:
    """What is unknown is empty, which Prometheus takes for no label."""
    if value is None or value == "":
        return ""
    return str(value).lower() if isinstance(value, bool) else label(str(value))


def _is_shortened(name: str) -> bool:
    return "~" in name and bool(_SHORTENED.search(name))


def label(name: str | None, max_chars: int = _NAME_CHARS) -> str:
    """None stands for all that found no room."""
    if name is None:
        return OTHER
    is_plain = name.isprintable() and name not in ("", OTHER) and not _is_shortened(name)
    if is_plain and len(name) <= max_chars:
        return name
    prefix = "".join(char if char.isprintable() else " " for char in name[: max_chars - 13])
    return f"{prefix}~{digest(name)}"
