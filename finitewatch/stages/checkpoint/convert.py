"""Converts the live state to the JSON that `schema.py` describes, and back."""

from pydantic import TypeAdapter

from finitewatch.stages.checkpoint import schema
from finitewatch.stages.state import Ledger

_LIVE = TypeAdapter(Ledger)


def to_json(ledger: Ledger) -> str:
    return schema.Ledger.model_validate(ledger, from_attributes=True).model_dump_json(by_alias=True)


def from_json(text: bytes) -> Ledger:
    return _LIVE.validate_python(schema.Ledger.model_validate_json(text).model_dump())
