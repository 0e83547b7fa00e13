"""History's tables, at format version 1. docs/reference/history.md says what their columns mean."""

from enum import StrEnum

import pyarrow as pa

from finitewatch.protocol import tensor_records

FORMAT_VERSION = 1


class Table(StrEnum):
    """In the order in which they give way when history is too large."""

    RECORDS = "records"
    TENSORS = "tensors"
    ROOFLINES = "rooflines"
    SET_ASIDE = "set_aside"
    QUARANTINE = "quarantine"
    JOBS = "jobs"
    INCIDENTS = "incidents"


TIME = "received_at"
REVISION = "revision"
# These tables get a new row whenever one changes. The last in this order holds: time alone can
# change a job, without a new revision.
RECENCY = (REVISION, TIME)
KEYS = {Table.JOBS: ("job_id", "first_seen"), Table.INCIDENTS: ("job_id", "incident_id")}

_TEXT, _WHOLE, _REAL, _MOMENT = pa.string(), pa.int64(), pa.float64(), pa.timestamp("us", "UTC")
_ORIGIN = {"job_id": _TEXT, TIME: _MOMENT, "node": _TEXT, "rank": _WHOLE}
_SPAN = {"job_id": _TEXT, TIME: _MOMENT, "first_seen": _MOMENT, "last_seen": _MOMENT}
INCIDENT_FIELDS = dict.fromkeys(("incident_id", "severity", "reason", "state", "summary"), _TEXT)
INCIDENT_ORIGIN = (
    dict.fromkeys(("step", "rank", "line"), _WHOLE)
    | dict.fromkeys(
        ("node", "gpu_uuid", "phase", "module", "op", "file", "metric", "kernel"), _TEXT
    )
    | {"certain": pa.bool_()}
)
JOB_COUNTS = ("attempt", "records", "tensor_records", "dropped_records", "refused_records")

# Records and rooflines have further columns, which differ from file to file.
SCHEMAS = {
    Table.RECORDS: _ORIGIN | {"attempt": _WHOLE, "record_id": _WHOLE, "kernel": _TEXT},
    Table.QUARANTINE: _ORIGIN
    | {"record_id": _WHOLE}
    | dict.fromkeys(("kernel", "metric", "kind", "cause"), _TEXT)
    | {"value": _REAL},
    Table.TENSORS: _ORIGIN | {"attempt": _WHOLE} | tensor_records.TYPES,
    Table.ROOFLINES: _SPAN
    | {"kernel": _TEXT}
    | dict.fromkeys(("launches", "first_record_id", "traits"), _WHOLE),
    Table.SET_ASIDE: _ORIGIN
    | {"records": _WHOLE, "type": _TEXT, "why": _TEXT, "source": _TEXT, "batch": pa.binary()},
    Table.JOBS: _SPAN
    | {REVISION: _WHOLE, "state": _TEXT, "gpu_model": _TEXT}
    | dict.fromkeys(JOB_COUNTS, _WHOLE)
    | {"source": _TEXT, "details": _TEXT},
    Table.INCIDENTS: _SPAN
    | {REVISION: _WHOLE, "attempt": _WHOLE}
    | INCIDENT_FIELDS
    | INCIDENT_ORIGIN
    | {"report": _TEXT},
}


def schema_of(table: Table) -> pa.Schema:
    return pa.schema(SCHEMAS[table])
