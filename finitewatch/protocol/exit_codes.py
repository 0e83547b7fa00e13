"""What a goodbye's exit code means. As in a shell, a signal is sent as 128 plus its number."""

import signal

_SIGNALS = {128 + each: each.name for each in signal.Signals}

STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)  # someone has stopped the job
OUT_OF_MEMORY = "OutOfMemoryError"  # the `error` of any exception that says so


def signal_of(exit_code: int | None) -> str | None:
    return _SIGNALS.get(exit_code or 0)
