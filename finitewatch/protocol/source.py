"""The sender's job and machine. Every message repeats them, so collectors keep no state."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, Self

from finitewatch.protocol.fields import (
    FieldError,
    check_count,
    check_mapping,
    check_text,
    decode_object,
    encode_object,
    is_finite_number,
)
from finitewatch.protocol.limits import MAX_ID_CHARS, MAX_NAME_CHARS

Variable = int | float | str

PARTITION = "compute_partition"  # a variable: SPX for a whole AMD GPU, or how it is divided

# Slurm's requeues and torchrun's restarts both keep the job id, so `attempt` counts both: restart 3
# of requeue 2 is attempt 2003. Each node counts its own restarts, so only the requeues agree.
ATTEMPTS_PER_REQUEUE = 1000

NODE, LAUNCHER = "node", "launcher"

_SMALL_FRAME_BYTES = 1024


@dataclass(frozen=True, slots=True)
class Ceilings:
    """A machine's roof: bytes per second by memory level, and FLOPs per second by precision."""

    bandwidth: dict[str, float]
    compute: dict[str, float]
    origin: str | None = None

    @classmethod
    def from_fields(cls, value: object) -> Self:
        fields = check_mapping("ceilings", value)
        rates: dict[str, dict[str, float]] = {"bandwidth": {}, "compute": {}}
        for group, table in rates.items():
            for name, rate in check_mapping(f"ceilings.{group}", fields.get(group, {})).items():
                check_text(f"a name in ceilings.{group}", name, MAX_NAME_CHARS)
                if not is_finite_number(rate) or not 1 <= rate <= 1e30:
                    raise FieldError(
                        f"ceilings.{group}.{name} must be a rate from 1 to 1e30 per second, "
                        f"not {rate!r:.60}"
                    )
                table[name] = float(rate)
        if not any(rates.values()):
            raise FieldError("ceilings must hold a rate under `bandwidth` or `compute`")
        return cls(rates["bandwidth"], rates["compute"], _optional_text(fields, "origin"))


@dataclass(frozen=True, slots=True)
class Source:
    job_id: str
    node: str
    attempt: int = 0
    rank: int | None = None
    gpu_model: str | None = None
    gpu_uuid: str | None = None
    variables: dict[str, Variable] = field(default_factory=dict)
    ceilings: Ceilings | None = None
    world_size: int | None = None
    imported: bool = False  # from a file, so it says nothing about a job that is running now
    program: str | None = None  # the same text for every run of one user's script
    # NODE reports on a machine and belongs to no job. LAUNCHER has started the job's processes.
    reporter: str | None = None
    job_name: str | None = None
    user: str | None = None

    @property
    def is_node(self) -> bool:
        return self.reporter == NODE

    @property
    def is_launcher(self) -> bool:
        return self.reporter == LAUNCHER

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        given = {key: value for key, value in fields.items() if value is not None}
        if not isinstance(given.get("imported", False), bool):
            raise FieldError(f"imported must be true or false, not {given['imported']!r:.60}")
        return cls(
            job_id=check_text("job_id", given.get("job_id"), MAX_ID_CHARS),
            node=check_text("node", given.get("node"), MAX_NAME_CHARS),
            attempt=check_count("attempt", given.get("attempt", 0)),
            rank=check_count("rank", given["rank"]) if "rank" in given else None,
            gpu_model=_optional_text(given, "gpu_model"),
            gpu_uuid=_optional_text(given, "gpu_uuid"),
            variables=_variables(given.get("variables", {})),
            ceilings=Ceilings.from_fields(given["ceilings"]) if "ceilings" in given else None,
            world_size=check_count("world_size", given.get("world_size", 0)) or None,
            imported=given.get("imported", False),
            program=_optional_text(given, "program"),
            reporter=_optional_text(given, "reporter"),
            job_name=_optional_text(given, "job_name"),
            user=_optional_text(given, "user"),
        )

    def encode(self) -> bytes:
        return encode_object(asdict(self))


def decode_source(frame: bytes) -> Source:
    """Each sender repeats its own frame, so frames are cached: many small ones, and few large."""
    return (_decode_small if len(frame) <= _SMALL_FRAME_BYTES else _decode_large)(frame)


def _decode(frame: bytes) -> Source:
    return Source.from_fields(decode_object(frame, "source frame"))


_decode_small, _decode_large = lru_cache(16_384)(_decode), lru_cache(1024)(_decode)


def _optional_text(fields: Mapping[str, Any], name: str) -> str | None:
    value = fields.get(name)
    return None if value is None else check_text(name, value, MAX_NAME_CHARS)


def _variables(value: object) -> dict[str, Variable]:
    variables: dict[str, Variable] = {}
    for name, given in check_mapping("variables", value).items():
        check_text("a variable's name", name, MAX_NAME_CHARS)
        if isinstance(given, str):
            variables[name] = check_text(f"variables.{name}", given, MAX_NAME_CHARS)
        elif is_finite_number(given):
            variables[name] = given
        elif given is not None:
            raise FieldError(f"variables.{name} must be a finite number or text, not {given!r:.60}")
    return variables
