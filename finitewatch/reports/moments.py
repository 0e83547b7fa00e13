"""Times as people give them, and as they read them."""

import re
from datetime import UTC, datetime, timedelta, tzinfo

EXAMPLES = "such as 2026-03-01, 2026-03-01T14:30, or 90m, 12h or 7d ago"

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGO = re.compile(r"(\d+(?:\.\d+)?) ?(s|m|h|d|w|(?:second|minute|hour|day|week)s?)(?: ago)?")


def parse_moment(text: str, zone: tzinfo | None) -> datetime:
    """`zone` is for a time that has none, and None is the local one. Raises ValueError."""
    try:
        if ago := _AGO.fullmatch(text.strip()):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2][0]]: float(ago[1])})
        moment = datetime.fromisoformat(text.strip())
        return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r:.60} is no time {EXAMPLES}.") from None


def to_the_minute(timestamp: str) -> str:
    """Takes a timestamp of the API."""
    return f"{timestamp[:16].replace('T', ' ')} UTC"
