"""Version 3 of the checkpoint: what is stored, under which key, and with which type.

Released daemons have written these keys, so none may change. A field's `alias` is its stored key,
where that differs from the attribute of the live class. No field has a default and no unknown key
is accepted, so a mismatch is an error and never a silent reset.

To store something new, give the format a new version and convert the older JSON in
`migrate.py`. CONTRIBUTING.md lists the steps.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

VERSION = 3

# Each is an Arrow table with the text column `_job` and the integer column `_first`.
TABLES = ("window", "kernels", "nodes", "invalid", "causes", "absent", "tensors")

TensorInfo = dict[str, bool | int | float | str | None]  # keys are columns of a tensor record
Bucket = tuple[float, int, int]  # its start in seconds, its invalid records, and all records before


class Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", populate_by_name=True)


class Ceilings(Stored):
    bandwidth: dict[str, float]
    compute: dict[str, float]
    origin: str | None


class Source(Stored):
    job_id: str
    node: str
    attempt: int
    rank: int | None
    gpu_model: str | None
    gpu_uuid: str | None
    variables: dict[str, int | float | str]
    ceilings: Ceilings | None
    world_size: int | None
    imported: bool
    program: str | None
    reporter: str | None
    job_name: str | None
    user: str | None


class Slice(Stored):
    index: int
    first_ns: int
    last_ns: int


class Failure(Stored):
    attempt: int
    node: str
    rank: int | None
    gpu_uuid: str | None
    exit_code: int | None
    error: str | None


class Ending(Stored):
    has_launcher: bool
    launcher_code: int | None
    first_failure: Failure | None
    earlier: tuple[Failure, ...]


class Job(Stored):
    source: Source
    first_ns: int
    last_ns: int
    attempt: int
    running_senders: int
    silent_senders: int
    idle_since_ns: int
    slices: tuple[Slice, ...]
    records: int
    tensor_records: int
    dropped_records: int
    refused_records: int
    first_silent: tuple[str, int | None] | None
    name: str | None
    user: str | None
    nodes: frozenset[str]
    running_launchers: int
    silent_launchers: int
    ending: Ending | None


class Sender(Stored):
    job_id: str
    attempt: int
    node: str
    rank: int | None
    heard_ns: int
    state: Literal["running", "silent", "ended"] | None
    floor: int
    seen: set[int]
    dropped: int
    is_launcher: bool


class JobRegistry(Stored):
    jobs: dict[str, Job]
    senders: dict[str, Sender]  # by "<length of sender id>:<sender id>:<job id>"


class RankLocation(Stored):
    rank: int | None
    node: str
    gpu_uuid: str | None
    program: str | None


class Rank(Stored):
    location: RankLocation = Field(alias="place")
    turn: int
    step: int | None
    step_source: str
    loss_scale: float | None
    headroom: TensorInfo | None
    has_ended: bool
    heard_at: float
    spans: list[tuple[int, int, int, int]]
    episodes: list[str]
    forgotten_step: int
    joined_at: float


class Episode(Stored):
    key: str  # "<run>:<first turn>:<sender id>"
    sender: str
    location: RankLocation = Field(alias="place")
    step_source: str
    first_step: int
    last_step: int
    last_turn: int
    bad_losses: int
    first_bad_loss_step: int | None
    skips: int
    damaged: int
    least_scale: float | None
    died: bool
    is_over: bool
    first: TensorInfo | None
    first_damage: TensorInfo | None
    trail: list[TensorInfo]
    incident_id: str | None
    lead_up: list[TensorInfo]


class Burst(Stored):
    evidence_at: float
    active_at: float
    imported: bool
    usual: dict[str, float]
    records: dict[str, int]
    firsts: dict[str, TensorInfo]


class Incident(Stored):
    incident_id: str
    run: int
    attempt: int
    reason: str
    first_ns: int
    last_ns: int
    is_critical: bool
    first_step: int | None
    last_step: int
    burst: Burst | None
    unheard: int
    members: set[str]
    unresolved: set[str]
    firsts: dict[int, tuple[int, str, str]]


class Series(Stored):
    kind: Literal["counter", "metric", "tensor", "mask"]
    groups: list[str]
    past_invalid: int
    window: list[Bucket]


class InvalidRates(Stored):
    seen: dict[str, int]
    series: dict[str, Series]  # by "<kind>:<name>"
    records: list[Bucket]


class RankPace(Stored):
    location: RankLocation
    heard_at: float
    peers: int
    weight: float
    total: float
    squares: float


class Period(Stored):
    opened_at: float
    timings: dict[str, tuple[str, float, float]]


class Paces(Stored):
    ranks: dict[str, RankPace]  # by "<rank>:<GPU>"
    periods: dict[int, Period]
    stragglers: list[TensorInfo]


class IncidentState(Stored):
    run: int
    attempt: int
    world_size: int
    heard_at: float
    forgotten_at: float | None
    ranks: dict[str, Rank]
    rank_numbers: set[int]
    episodes: dict[str, Episode]
    incidents: list[Incident]
    rates: InvalidRates = Field(alias="meter")
    skipped_steps: int
    seconds: float
    profiled_seconds: float
    observed_headroom: dict[str, TensorInfo]
    blind_spots: list[str]
    past_senders: set[str]
    growth: dict[str, TensorInfo]
    paces: dict[str, Paces]


class GpuHealth(Stored):
    node: str
    heard_ns: int
    counts: dict[str, int]
    conditions: dict[str, int]
    xids: dict[int, int]


class State(Stored):
    at_ns: int
    uptime_ns: int = Field(alias="watched_ns")
    doubted_ns: int
    doubted_until_ns: int
    quarantine_free_at: float
    next_record: int
    next_entry: int
    packs: str
    registry: JobRegistry = Field(alias="roster")
    counts: dict[str, int]
    incidents: dict[str, IncidentState] = Field(alias="watches")
    noticed: dict[str, set[str]]
    gpus: dict[str, GpuHealth]
