"""What the two ways of summarizing tensor records share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from finitewatch.protocol.tensor_records import KINDS, Role
from finitewatch.stages.incidents.evidence import Evidence
from finitewatch.stages.incidents.ranks import TensorInfo

MAX_SECONDS = 1e9  # of one step, so that a sum of steps stays finite
NAMED_ROLES = [role.value for role in Role if role is not Role.COUNTED]

# The columns that go into a TensorInfo. Checkpoints store them under these names.
PLACE = ("step", "phase", "model", "module", "module_type", "tensor", "dtype")
TENSOR_INFO = (
    *("role", "turn", "order", *PLACE, "op", "file", "line", *KINDS, "elements"),
    *("note", "capture", "cause", "parameter", "batch_rows"),
    *("optimizer_steps", "unix_time", "calls", "layers"),
)
HEADROOM = ("headroom", "abs_max", "dtype", "module", "tensor")


class Summary(NamedTuple):
    evidence: Evidence
    counts: list[tuple[str, str, float]]  # of invalid values: phase, kind and count


def pick(row: Mapping[str, Any], names: tuple[str, ...]) -> TensorInfo:
    return dict(zip(names, map(row.get, names), strict=True))
