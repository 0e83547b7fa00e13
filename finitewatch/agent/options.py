"""The options for watching a job, which `finitewatch run` passes on in environment variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

DEEP = "FINITEWATCH_DEEP"
PROFILE = "FINITEWATCH_PROFILE"
EXPECT = "FINITEWATCH_EXPECT"  # one pattern per line
COPY_LIMIT = "FINITEWATCH_COPY_LIMIT"
CAPTURE = "FINITEWATCH_CAPTURE"
CAPTURE_LIMIT = "FINITEWATCH_CAPTURE_LIMIT"
REPLAY = "FINITEWATCH_REPLAY"  # the path of the plan that `finitewatch replay` wrote
DEFAULT_CAPTURE_BYTES = 32 << 30
EVERY_STEP = range(2**62)


@dataclass(frozen=True, slots=True)
class Options:
    endpoint: str | None = None
    job_id: str | None = None
    deep: range = range(0)
    profile: bool = True
    expect: tuple[str, ...] = ()
    copy_bytes: int | None = None  # by default, a share of the host's free memory
    capture: str | None = None
    capture_bytes: int = DEFAULT_CAPTURE_BYTES
    replay: str | None = None

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> Self:
        deep = parse_steps(environ[DEEP]) if environ.get(DEEP) else range(0)
        expect = tuple(filter(None, environ.get(EXPECT, "").split("\n")))
        return cls(
            deep=deep,
            profile=environ.get(PROFILE) != "0",
            expect=expect,
            copy_bytes=int(environ[COPY_LIMIT]) if environ.get(COPY_LIMIT) else None,
            capture=environ.get(CAPTURE) or None,
            capture_bytes=int(environ.get(CAPTURE_LIMIT) or DEFAULT_CAPTURE_BYTES),
            replay=environ.get(REPLAY) or None,
        )


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise ValueError(f"{text!r} is no size; write 500MB or 20GiB")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_steps(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,15})(-([0-9]{1,15})?)?", text.strip())
    if match is None or (match[3] and int(match[3]) < int(match[1])):
        raise ValueError(f"{text!r} is no range of steps; write 120, 100-120 or 100-")
    last = match[3] if match[2] else match[1]
    return range(int(match[1]), EVERY_STEP.stop if last is None else int(last) + 1)
