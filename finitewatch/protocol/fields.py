"""Typed fields of the protocol's JSON frames. Unknown keys are ignored, for later versions."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeGuard

from finitewatch.protocol.limits import MAX_JSON_BYTES

_MAX_INTEGER = 2**63 - 1


class FieldError(ValueError):
    """A frame or an argument that the protocol does not allow."""


def encode_object(fields: Mapping[str, Any]) -> bytes:
    present = {key: value for key, value in fields.items() if value is not None}
    return json.dumps(present, separators=(",", ":"), allow_nan=False).encode()


def decode_object(frame: bytes, what: str) -> dict[str, Any]:
    if len(frame) > MAX_JSON_BYTES:
        raise FieldError(f"the {what} has more than {MAX_JSON_BYTES} bytes")
    try:
        fields = json.loads(frame.decode())
    except (ValueError, RecursionError) as error:
        raise FieldError(f"the {what} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise FieldError(f"the {what} must be a JSON object")
    return fields


def check_text(name: str, value: object, max_chars: int) -> str:
    if value is None:
        raise FieldError(f"{name} is missing")
    if not isinstance(value, str) or not 0 < len(value) <= max_chars:
        raise FieldError(f"{name} must be text of 1 to {max_chars} characters, not {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise FieldError(f"{name} is not valid Unicode: {value!r:.60}") from None
    return value


def check_count(name: str, value: object) -> int:
    """The limit of 2**48 lets many counts be added up in 64 bits."""
    if value is None:
        raise FieldError(f"{name} is missing")
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**48:
        raise FieldError(f"{name} must be a whole number from 0 to 2**48 - 1, not {value!r:.60}")
    return value


def check_mapping(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise FieldError(f"{name} must map names to values, not {value!r:.60}")
    return value


def is_finite_number(value: object) -> TypeGuard[int | float]:
    if isinstance(value, int):
        return not isinstance(value, bool) and abs(value) <= _MAX_INTEGER
    return isinstance(value, float) and math.isfinite(value)
