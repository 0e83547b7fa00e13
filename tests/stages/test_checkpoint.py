"""A checkpoint that a release wrote, in which every field is set, against today's live classes."""

import dataclasses
import io
import json
import zipfile
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from finitewatch.daemon.checkpoint_file import encode_state, read_state
from finitewatch.stages.checkpoint import schema
from finitewatch.stages.state import empty_tables
from finitewatch.storage import StoreError

STORED = Path(__file__).parents[1] / "fixtures" / "stored"
*OLDER, RELEASED = (
    next(STORED.glob(f"v{version}_every_field/data/state/*.zip"))
    for version in range(1, schema.VERSION + 1)
)
TESTED_APART = {"State.tables", "State.recent"}  # the second is not stored
SETS = {"seen", "members", "unresolved", "rank_numbers", "noticed", "past_senders", "nodes"}


def stored_json(archive):
    return json.loads(zipfile.ZipFile(archive).read("ledger.json"))


def with_sorted_sets(value, key=None):
    """Also turns each dict into a list, because the order of its keys is part of the state."""
    if isinstance(value, dict):
        return [(k, with_sorted_sets(v, key if key == "noticed" else k)) for k, v in value.items()]
    if isinstance(value, list):
        return sorted(value) if key in SETS else list(map(with_sorted_sets, value))
    return value


def objects_in(value):
    if dataclasses.is_dataclass(value):
        yield value
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from objects_in(each)


def default_of(field):
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def test_every_field_of_the_live_state_is_filled_from_a_released_checkpoint():
    """This fails for a new field, until the schema and a new fixture have it."""
    fields, filled = set(), set()
    for each in objects_in(read_state(RELEASED)):
        for field in dataclasses.fields(each):
            fields.add(name := f"{type(each).__name__}.{field.name}")
            value = getattr(each, field.name)
            if name in TESTED_APART or (value and value != default_of(field)):
                filled.add(name)
    assert fields == filled
    assert len(fields) >= sum(len(model.model_fields) for model in schema.Stored.__subclasses__())


def test_a_released_checkpoint_is_written_again_with_the_same_keys_and_values():
    written = io.BytesIO(encode_state(read_state(RELEASED)))
    assert with_sorted_sets(stored_json(written)) == with_sorted_sets(stored_json(RELEASED))
    before, after = zipfile.ZipFile(RELEASED), zipfile.ZipFile(written)
    assert after.namelist() == before.namelist()
    for name in schema.TABLES:
        table = pl.read_ipc(before.read(f"{name}.arrow"))
        assert table.height
        assert_frame_equal(pl.read_ipc(after.read(f"{name}.arrow")), table)


def only_keys_of(old, new):
    if isinstance(old, dict):
        return {key: only_keys_of(old[key], value) for key, value in new.items() if key in old}
    return new


@pytest.mark.parametrize("path", OLDER)
def test_an_older_checkpoint_keeps_every_value_through_its_migrations(path):
    before, after = stored_json(path), stored_json(io.BytesIO(encode_state(read_state(path))))
    assert with_sorted_sets(only_keys_of(before, after)) == with_sorted_sets(before)


def test_the_live_tables_have_the_columns_of_the_released_ones():
    released = read_state(RELEASED).tables
    for name, table in empty_tables().items():
        assert table.schema.items() <= released[name].schema.items()


@pytest.mark.parametrize("new_key", [None, "skips"])
def test_a_missing_or_unknown_key_is_an_error_and_not_a_reset(tmp_path, new_key):
    content = stored_json(RELEASED)
    job = content["watches"]["restarted"]
    job.update({new_key: 1}) if new_key else job.pop("skipped_steps")
    with zipfile.ZipFile(tmp_path / "state.zip", "w") as archive:
        for name in (released := zipfile.ZipFile(RELEASED)).namelist():
            is_changed = name == "ledger.json"
            archive.writestr(name, json.dumps(content) if is_changed else released.read(name))
    with pytest.raises(StoreError, match=f"watches.restarted.{new_key or 'skipped_steps'}"):
        read_state(tmp_path / "state.zip")
