"""The daemon's settings. services/finitewatch/config.yaml explains each one."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from finitewatch.history.maintenance import Retention
from finitewatch.history.partitions import MAX_PARTITIONS
from finitewatch.history.record_rows import Keep
from finitewatch.history.tables import Table
from finitewatch.protocol.endpoints import check_endpoint, join_address, split_address
from finitewatch.protocol.limits import (
    DEFAULT_ENDPOINT,
    DEFAULT_HTTP,
    HEARTBEAT_SECONDS,
    MAX_WORKERS,
)
from finitewatch.protocol.patterns import check_pattern
from finitewatch.stages.incidents.expected import Expected
from finitewatch.stages.incidents.thresholds import Thresholds
from finitewatch.stages.policy import Policy
from finitewatch.yaml_file import Strict

_DEFAULTS = Policy()
_THRESHOLDS = _DEFAULTS.thresholds
_YEAR_SECONDS = 366 * 86_400


def check_http(address: str) -> str:
    found = split_address(address.removeprefix("http://").removesuffix("/"))
    if found is None:
        raise ValueError(f"{address!r} is no address; write HOST:PORT")
    return join_address(*found)


def _check_url(url: str) -> str:
    """Alerts link to this, so it may hold no password, and nothing that would end a link."""
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", url := url.strip()):
        raise ValueError("write an address such as https://finitewatch.example.org")
    return url.rstrip("/")


def _check_path(value: object) -> object:
    """Errors do not quote the value: it may be a secret that was pasted in place of a path."""
    if not isinstance(value, str):
        return value
    if not value or "\0" in value:
        raise ValueError("this is no path")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise ValueError("the user behind ~ has no home folder; write the whole path") from None


_Path = Annotated[Path, BeforeValidator(_check_path)]


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "finitewatch"


class JournalConfig(Strict):
    backend: Literal["files", "jetstream"] = "files"
    max_bytes: int = Field(4 << 30, ge=1 << 20)
    max_lag_bytes: int = Field(64 << 20, ge=1 << 20)
    checkpoint_seconds: float = Field(60, gt=0, le=_YEAR_SECONDS)


def _check_server(url: str) -> str:
    if "@" in url:
        raise ValueError("a password goes in jetstream.password_file, and not in the address")
    found = split_address(url.removeprefix("nats://").removeprefix("tls://"))
    if found is None or found[1] == 0:
        raise ValueError(f"{url!r} is no address; write nats://HOST:PORT or tls://HOST:PORT")
    return f"{'tls' if url.startswith('tls://') else 'nats'}://{join_address(*found)}"


class JetStreamConfig(Strict):
    servers: tuple[Annotated[str, AfterValidator(_check_server)], ...] = Field(
        ("nats://127.0.0.1:4222",), min_length=1
    )
    name: str = Field("finitewatch", pattern=r"^[A-Za-z0-9_]{1,32}$")
    partitions: int = Field(8, ge=1, le=MAX_PARTITIONS)
    replicas: int = Field(3, ge=1, le=5)
    lease_seconds: float = Field(10, ge=2, le=3600)
    user: str | None = None
    password_file: _Path | None = None
    credentials_file: _Path | None = None
    tls_ca_file: _Path | None = None
    tls_certificate_file: _Path | None = None
    tls_key_file: _Path | None = None

    @model_validator(mode="after")
    def _in_pairs(self) -> Self:
        _check_pairs(self, ("user", "password_file"), ("tls_certificate_file", "tls_key_file"))
        if self.user and self.credentials_file:
            raise ValueError("give a user or a credentials_file, not both")
        return self

    @property
    def has_tls(self) -> bool:
        has_tls_url = any(url.startswith("tls://") for url in self.servers)
        return bool(has_tls_url or self.tls_ca_file or self.tls_certificate_file)


def _check_pairs(config: Strict, *pairs: tuple[str, str]) -> None:
    for pair in pairs:
        if len({getattr(config, name) is None for name in pair}) > 1:
            raise ValueError(f"{' and '.join(pair)} go together")


class HistoryConfig(Strict):
    records: Keep = "all"
    records_days: float = Field(14, gt=0)
    rooflines_days: float = Field(90, gt=0)
    evidence_days: float = Field(400, gt=0)
    max_bytes: int = Field(20 << 30, ge=1 << 20)
    query_seconds: float = Field(60, gt=0, le=3000)

    @model_validator(mode="after")
    def _evidence_is_kept_longest(self) -> Self:
        if self.evidence_days < max(self.records_days, self.rooflines_days):
            raise ValueError("evidence_days may not be less than records_days or rooflines_days")
        return self

    def retention(self, max_bytes: int) -> Retention:
        days = dict.fromkeys(Table, self.evidence_days) | {Table.ROOFLINES: self.rooflines_days}
        records = dict.fromkeys((Table.RECORDS, Table.TENSORS), self.records_days)
        return Retention(days | records, max_bytes)


class AccessConfig(Strict):
    key_file: _Path | None = None
    client_keys: _Path | None = None
    tls_certificate_file: _Path | None = None
    tls_key_file: _Path | None = None
    token_file: _Path | None = None

    @model_validator(mode="after")
    def _in_pairs(self) -> Self:
        _check_pairs(self, ("key_file", "client_keys"), ("tls_certificate_file", "tls_key_file"))
        return self


class LogConfig(Strict):
    format: Literal["auto", "json", "text"] = "auto"
    level: Literal["info", "warning", "error"] = "info"


class JobsConfig(Strict):
    max_jobs: int = Field(_DEFAULTS.max_jobs, ge=1, le=10**8)
    max_senders: int = Field(_DEFAULTS.max_senders, ge=1)
    silent_after_seconds: float = Field(
        _DEFAULTS.silent_after_seconds, ge=2 * HEARTBEAT_SECONDS, le=_YEAR_SECONDS
    )
    expire_after_seconds: float = Field(_DEFAULTS.expire_after_seconds, ge=1, le=_YEAR_SECONDS)


class SeriesConfig(Strict):
    max_total: int = Field(_DEFAULTS.max_series, ge=400, le=10**8)
    max_per_job: int = Field(_DEFAULTS.max_series_per_job, ge=200, le=10**8)


class RooflineConfig(Strict):
    interval_seconds: float = Field(30, gt=0, le=_YEAR_SECONDS)
    window_seconds: float = Field(2 * _DEFAULTS.slice_seconds, ge=1, le=_YEAR_SECONDS)
    max_kernels: int = Field(_DEFAULTS.max_kernels, ge=1, le=10**8)
    max_kernels_per_job: int = Field(_DEFAULTS.max_kernels_per_job, ge=1, le=10**8)
    keep_per_job: int = Field(20, ge=0)
    max_bytes: int = Field(1 << 30, ge=1 << 20)
    max_jobs: int = Field(1000, ge=1)


class RecordsConfig(Strict):
    recent_bytes: int = Field(_DEFAULTS.recent_bytes, ge=0)


class ExpectedConfig(Strict):
    name: Annotated[str, AfterValidator(check_pattern)]
    job_id: Annotated[str, AfterValidator(check_pattern)] = "*"


class IncidentsConfig(Strict):
    bad_losses: int = Field(_THRESHOLDS.bad_losses, ge=1)
    skipped_steps: int = Field(_THRESHOLDS.skipped_steps, ge=1)
    min_loss_scale: float = Field(_THRESHOLDS.min_loss_scale, ge=0, le=1e38)
    burst_records: int = Field(_THRESHOLDS.burst_records, ge=1)
    burst_seconds: float = Field(_THRESHOLDS.burst_seconds, ge=1, le=_YEAR_SECONDS)
    burst_rise: float = Field(_THRESHOLDS.burst_rise, ge=1, le=1e9)
    low_headroom: float = Field(_THRESHOLDS.low_headroom, ge=0, le=1e38)
    straggler_ratio: float = Field(_THRESHOLDS.straggler_ratio, gt=1, le=1e9)
    keep_seconds: float = Field(_THRESHOLDS.keep_seconds, ge=0, le=_YEAR_SECONDS)
    max_per_job: int = Field(_THRESHOLDS.max_per_job, ge=1, le=1000)
    expected: tuple[ExpectedConfig, ...] = ()


class Config(Strict):
    role: Literal["all", "collector", "worker"] = "all"
    workers: int = Field(default=1, ge=1, le=MAX_WORKERS)
    listen: Annotated[str, AfterValidator(check_endpoint)] = DEFAULT_ENDPOINT
    http: Annotated[str, AfterValidator(check_http)] = DEFAULT_HTTP
    external_url: Annotated[str, AfterValidator(_check_url)] | None = None
    insecure: bool = False
    data_dir: _Path = Field(default_factory=_default_data_dir)
    packs: tuple[_Path, ...] = ()
    journal: JournalConfig = JournalConfig.model_construct()
    jetstream: JetStreamConfig = JetStreamConfig.model_construct()
    history: HistoryConfig = HistoryConfig.model_construct()
    access: AccessConfig = AccessConfig.model_construct()
    log: LogConfig = LogConfig.model_construct()
    jobs: JobsConfig = JobsConfig.model_construct()
    incidents: IncidentsConfig = IncidentsConfig.model_construct()
    series: SeriesConfig = SeriesConfig.model_construct()
    roofline: RooflineConfig = RooflineConfig.model_construct()
    records: RecordsConfig = RecordsConfig.model_construct()

    def policy(self) -> Policy:
        return Policy(
            max_series=self.series.max_total,
            max_series_per_job=self.series.max_per_job,
            max_jobs=self.jobs.max_jobs,
            max_senders=self.jobs.max_senders,
            silent_after_seconds=self.jobs.silent_after_seconds,
            expire_after_seconds=self.jobs.expire_after_seconds,
            slice_seconds=self.roofline.window_seconds / 2,
            max_kernels=self.roofline.max_kernels,
            max_kernels_per_job=self.roofline.max_kernels_per_job,
            recent_bytes=self.records.recent_bytes,
            workers=self.workers,
            thresholds=Thresholds(**self.incidents.model_dump(exclude={"expected"})),
            expected=tuple(Expected(each.name, each.job_id) for each in self.incidents.expected),
        )
