"""The daemon's settings. services/finitewatch/config.yaml explains each one."""

import ipaddress
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from finitewatch.history.tables import Table
from finitewatch.history.upkeep import Retention
from finitewatch.settings.yaml_file import SettingsError, Strict, read_yaml
from finitewatch.stages.incidents.expected import Expected
from finitewatch.stages.incidents.thresholds import Thresholds
from finitewatch.stages.policy import Policy
from finitewatch.wire.endpoints import check_endpoint, join_address, split_address
from finitewatch.wire.limits import DEFAULT_ENDPOINT, DEFAULT_HTTP, HEARTBEAT_SECONDS
from finitewatch.wire.patterns import check_pattern

_DEFAULTS = Policy()
_THRESHOLDS = _DEFAULTS.thresholds
_YEAR_SECONDS = 366 * 86_400


def _check_http(address: str) -> str:
    found = split_address(address.removeprefix("http://").removesuffix("/"))
    if found is None:
        raise ValueError(f"{address!r} is no address; write HOST:PORT")
    return join_address(*found)


def _check_path(value: object) -> object:
    """No message repeats the value, which may be a secret in place of its file."""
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
    max_bytes: int = Field(4 << 30, ge=1 << 20)
    max_lag_bytes: int = Field(64 << 20, ge=1 << 20)
    checkpoint_seconds: float = Field(60, gt=0, le=_YEAR_SECONDS)


class HistoryConfig(Strict):
    records: Literal["all", "invalid"] = "all"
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
        for pair in (("key_file", "client_keys"), ("tls_certificate_file", "tls_key_file")):
            if len({getattr(self, name) is None for name in pair}) > 1:
                raise ValueError(f"{' and '.join(pair)} go together")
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
    keep_seconds: float = Field(_THRESHOLDS.keep_seconds, ge=0, le=_YEAR_SECONDS)
    max_per_job: int = Field(_THRESHOLDS.max_per_job, ge=1, le=1000)
    expected: tuple[ExpectedConfig, ...] = ()


class Config(Strict):
    listen: Annotated[str, AfterValidator(check_endpoint)] = DEFAULT_ENDPOINT
    http: Annotated[str, AfterValidator(_check_http)] = DEFAULT_HTTP
    insecure: bool = False
    data_dir: _Path = Field(default_factory=_default_data_dir)
    packs: tuple[_Path, ...] = ()
    journal: JournalConfig = JournalConfig.model_construct()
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
            thresholds=Thresholds(**self.incidents.model_dump(exclude={"expected"})),
            expected=tuple(Expected(each.name, each.job_id) for each in self.incidents.expected),
        )


def load_config(path: Path | None, flags: Mapping[str, Any]) -> Config:
    """Flags win over the file, but their packs add to its packs. Paths start from its folder."""
    changes = {name: value for name, value in flags.items() if value}
    places = {name: f"--{name}" for name in ("listen", "http")}
    config = Config()
    if path is not None:
        document = read_yaml(path)
        if keys := sorted({"metrics", "counters"} & document.content.keys()):
            raise SettingsError(f"{document.place(keys[0])}: this is a pack; pass it with --pack")
        config = document.validate(Config)
        places |= {name: document.place(name) for name in places if name not in changes}
        found = {"packs": tuple(path.parent / pack for pack in config.packs)}
        for index, pack in enumerate(found["packs"]):
            if not os.path.exists(pack):  # noqa: PTH110 (Path.exists raises on some names)
                raise SettingsError(f"{document.place('packs', index)}: there is no pack {pack}")
        if "data_dir" in config.model_fields_set:
            changes.setdefault("data_dir", path.parent / config.data_dir)
        secrets = {name: path.parent / file for name, file in config.access if file}
        config = config.model_copy(update={**found, "access": AccessConfig(**secrets)})
    if "packs" in changes:
        changes["packs"] = (*config.packs, *changes["packs"])
    for name, check in (("listen", check_endpoint), ("http", _check_http)):
        try:
            changes |= {name: check(changes[name])} if name in changes else {}
        except ValueError as error:
            raise SettingsError(f"--{name}: {error}") from None
    config = config.model_copy(update=changes)
    access = config.access
    for name, address, guards in (
        ("listen", config.listen, {"key_file": access.key_file, "client_keys": access.client_keys}),
        (
            "http",
            config.http,
            {"token_file": access.token_file, "tls_certificate_file": access.tls_certificate_file},
        ),
    ):
        lacking = [f"access.{key}" for key, file in guards.items() if file is None]
        if lacking and not (config.insecure or _is_local(address)):
            raise SettingsError(
                f"{places[name]}: {address} can be reached from other machines, so it needs "
                f"{' and '.join(lacking)} in the config; "
                "`finitewatch keygen` makes keys and tokens. "
                "On a network that you trust, pass --insecure or set `insecure: true` instead."
            )
    return config


def _is_local(address: str) -> bool:
    host, _ = split_address(address) or ("localhost", 0)  # ipc://
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
