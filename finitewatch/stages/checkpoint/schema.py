"""Version 1 of the checkpoint: what is stored, under which key, and with which type.

Released daemons have written these keys, so none may change. A field's `alias` is its stored key,
where that differs from the attribute of the live class. No field has a default and no unknown key
is accepted, so a mismatch is an error and never a silent reset.

To store something new, give the format a new version and convert the older JSON before it is
validated. CONTRIBUTING.md lists the steps.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict

VERSION = 1

# Each is an Arrow table with the text column `_job` and the integer column `_first`.
TABLES = ("window", "kernels", "nodes", "invalid", "causes", "absent", "tensors")

Site = dict[str, bool | int | float | str | None]  # keys are columns of a tensor record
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


class Slice(Stored):
    index: int
    first_ns: int
    last_ns: int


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


class Roster(Stored):
    jobs: dict[str, Job]
    senders: dict[str, Sender]  # by "<length of sender id>:<sender id>:<job id>"


class Place(Stored):
    rank: int | None
    node: str
    gpu_uuid: str | None


class Rank(Stored):
    place: Place
    turn: int
    step: int | None
    step_source: str
    loss_scale: float | None
    headroom: Site | None
    has_ended: bool
    heard_at: float
    spans: list[tuple[int, int, int, int]]
    episodes: list[str]
    forgotten_step: int


class Episode(Stored):
    key: str  # "<run>:<first turn>:<sender id>"
    sender: str
    place: Place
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
    first: Site | None
    first_damage: Site | None
    trail: list[Site]
    incident_id: str | None


class Burst(Stored):
    evidence_at: float
    active_at: float
    imported: bool
    usual: dict[str, float]
    records: dict[str, int]
    firsts: dict[str, Site]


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


class Meter(Stored):
    seen: dict[str, int]
    series: dict[str, Series]  # by "<kind>:<name>"
    records: list[Bucket]


class Watch(Stored):
    run: int
    attempt: int
    world_size: int
    heard_at: float
    forgotten_at: float | None
    ranks: dict[str, Rank]
    rank_numbers: set[int]
    episodes: dict[str, Episode]
    incidents: list[Incident]
    meter: Meter
    skipped_steps: int
    seconds: float
    profiled_seconds: float
    observed_headroom: dict[str, Site]
    blind_spots: list[str]


class Ledger(Stored):
    at_ns: int
    watched_ns: int
    next_record: int
    next_entry: int
    packs: str
    roster: Roster
    counts: dict[str, int]
    watches: dict[str, Watch]
    noticed: dict[str, set[str]]
