"""History's tables, at format version 1. docs/reference/history.md says what their columns mean."""

from enum import StrEnum

import pyarrow as pa

from finitewatch.protocol import tensor_records

COUNTERS_SUFFIX = ".counters.parquet"  # of a file whose metrics are derived; see formulas.py
FORMAT_VERSION = 1


class Table(StrEnum):
    """In the order in which retention removes their files when history is too large."""

    RECORDS = "records"
    TENSORS = "tensors"
    ROOFLINES = "rooflines"
    SET_ASIDE = "set_aside"
    QUARANTINE = "quarantine"
    GPU_EVENTS = "gpu_events"
    JOBS = "jobs"
    INCIDENTS = "incidents"


TIME = "received_at"
REVISION = "revision"
# The tables in KEYS get a new row for each change. The last row in RECENCY order is current.
# The time is part of that order because a job can fall silent without a new revision.
RECENCY = (REVISION, TIME)
KEYS = {Table.JOBS: ("job_id", "first_seen"), Table.INCIDENTS: ("job_id", "incident_id")}

_TEXT, _INT, _FLOAT, _TIMESTAMP = pa.string(), pa.int64(), pa.float64(), pa.timestamp("us", "UTC")
_ORIGIN = {"job_id": _TEXT, TIME: _TIMESTAMP, "node": _TEXT, "rank": _INT}
_SPAN = {"job_id": _TEXT, TIME: _TIMESTAMP, "first_seen": _TIMESTAMP, "last_seen": _TIMESTAMP}
INCIDENT_FIELDS = dict.fromkeys(("incident_id", "severity", "reason", "state", "summary"), _TEXT)
INCIDENT_ORIGIN = (
    dict.fromkeys(("step", "rank", "line"), _INT)
    | dict.fromkeys(
        ("node", "gpu_uuid", "phase", "module", "op", "file", "metric", "kernel"), _TEXT
    )
    | {"certain": pa.bool_(), "model": _TEXT, "program": _TEXT}
)
_JOB_COUNTS = ("attempt", "records", "tensor_records", "dropped_records", "refused_records")
_FAILURE = pa.struct(
    {"attempt": _INT, "node": _TEXT, "rank": _INT, "gpu_uuid": _TEXT}
    | {"exit_code": _INT, "error": _TEXT}
)

# Records and rooflines have further columns, which differ from file to file.
SCHEMAS = {
    Table.RECORDS: _ORIGIN | {"attempt": _INT, "record_id": _INT, "kernel": _TEXT},
    Table.QUARANTINE: _ORIGIN
    | {"record_id": _INT}
    | dict.fromkeys(("kernel", "metric", "kind", "cause"), _TEXT)
    | {"value": _FLOAT},
    Table.TENSORS: _ORIGIN | {"attempt": _INT} | tensor_records.TYPES,
    Table.ROOFLINES: _SPAN
    | {"kernel": _TEXT}
    | dict.fromkeys(("launches", "first_record_id", "traits"), _INT),
    Table.SET_ASIDE: _ORIGIN
    | {"records": _INT, "type": _TEXT, "why": _TEXT, "source": _TEXT, "batch": pa.binary()},
    Table.GPU_EVENTS: {TIME: _TIMESTAMP}
    | dict.fromkeys(("node", "gpu_uuid", "gpu_model", "event"), _TEXT)
    | dict.fromkeys(("xid", "occurrences", "unix_seconds"), _INT),
    Table.JOBS: _SPAN
    | {REVISION: _INT, "state": _TEXT, "gpu_model": _TEXT}
    | dict.fromkeys(_JOB_COUNTS, _INT)
    | {"source": _TEXT, "details": _TEXT}
    | dict.fromkeys(("name", "user", "outcome"), _TEXT)
    | {"exit_code": _INT, "nodes": pa.list_(_TEXT), "failures": pa.list_(_FAILURE)}
    | {"step": _INT, "invalid_count": _INT},
    Table.INCIDENTS: _SPAN
    | {REVISION: _INT, "attempt": _INT}
    | INCIDENT_FIELDS
    | INCIDENT_ORIGIN
    | {"report": _TEXT, "earlier_run": pa.bool_()},
}


def schema_of(table: Table) -> pa.Schema:
    return pa.schema(SCHEMAS[table])
