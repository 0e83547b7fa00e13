"""The reasons for which a daemon refuses a message."""

from enum import StrEnum


class Reason(StrEnum):
    """Why a message was refused. These become label values, so the set must stay small."""

    BAD_MESSAGE = "bad_message"
    UNSUPPORTED_VERSION = "unsupported_version"
    NOT_ARROW = "not_arrow"
    NO_KERNEL = "no_kernel"
    BAD_COLUMN = "bad_column"
    TOO_LARGE = "too_large"
    TOO_MANY_JOBS = "too_many_jobs"


class RefusedError(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def at_most(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise RefusedError(
            Reason.TOO_LARGE, f"the batch has {found} {what}; the limit is {limit}. Split it."
        )
