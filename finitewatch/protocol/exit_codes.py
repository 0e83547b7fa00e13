"""What a goodbye's exit code means. As in a shell, a signal is sent as 128 plus its number."""

import signal

_SIGNALS = {128 + each: each.name for each in signal.Signals}

STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)  # someone has stopped the job
OUT_OF_MEMORY = "OutOfMemoryError"  # the `error` of any exception that says so
LOST_PEER = "CommunicationError"  # of any that says that another rank did not answer


def signal_of(exit_code: int | None) -> str | None:
    return _SIGNALS.get(exit_code or 0)


def is_crash(exit_code: int | None) -> bool:
    return signal_of(exit_code) is not None and exit_code not in STOPPED
