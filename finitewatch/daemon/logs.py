"""The daemon's log: a line for each event, as JSON or text, at a bounded rate."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from logging.handlers import BufferingHandler

from finitewatch.daemon.config import LogConfig
from finitewatch.reports.roofline.captions import printable

_BURST, _PER_SECOND = 200, 2.0  # the rate limit for each message template
_MAX_TEMPLATES = 1000
_MAX_CHARS = 8000


@dataclass(slots=True)
class _TokenBucket:
    at: float
    tokens: float = _BURST
    suppressed: int = 0


class DaemonLog(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self.suppressed = 0
        self._is_json = False
        self._buckets: dict[tuple[str, str], _TokenBucket] = {}

    def install(self, config: LogConfig) -> None:
        self._is_json = config.format == "json" or (
            config.format == "auto" and not self.stream.isatty()
        )
        logging.getLogger().handlers = [self]
        logging.getLogger("finitewatch").setLevel(config.level.upper())
        self.setLevel(config.level.upper())  # for the libraries' loggers
        logging.captureWarnings(True)

    @contextmanager
    def buffered(self) -> Iterator[None]:
        """Delays log records. Loading the settings may warn before the log format is known."""
        root, held = logging.getLogger(), BufferingHandler(sys.maxsize)
        root.addHandler(held)
        try:
            yield
        finally:
            root.removeHandler(held)
            for record in held.buffer:
                root.handle(record)

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._buckets) >= _MAX_TEMPLATES:
            del self._buckets[next(iter(self._buckets))]
        template = record.name, str(record.msg)
        bucket = self._buckets.setdefault(template, _TokenBucket(record.created))
        refill = abs(record.created - bucket.at) * _PER_SECOND
        bucket.tokens, bucket.at = min(_BURST, bucket.tokens + refill), record.created
        if bucket.tokens < 1:
            bucket.suppressed += 1
            self.suppressed += 1
            return
        bucket.tokens -= 1
        record.suppressed, bucket.suppressed = bucket.suppressed, 0
        super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        trace = record.exc_info and logging.Formatter().formatException(record.exc_info)
        fields = {
            "time": moment.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "message": record.getMessage()[:_MAX_CHARS],
            "logger": record.name,
            "job_id": getattr(record, "job_id", None),
            "suppressed": getattr(record, "suppressed", 0),
            "traceback": trace,
        }
        if self._is_json:
            return json.dumps({key: value for key, value in fields.items() if value})
        more = f" (and {fields['suppressed']} more like it)" if fields["suppressed"] else ""
        # Later lines are indented, so that text from a job cannot forge a log line.
        lines = f"{fields['message']}{more}\n{trace or ''}".rstrip().split("\n")
        return f"{fields['time']} {record.levelname} " + "\n    ".join(map(printable, lines))

    def handleError(self, record: logging.LogRecord) -> None:
        """Only counts the error. The default prints a traceback, even if the disk is full."""
        self.suppressed += 1
