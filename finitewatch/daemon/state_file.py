"""The stages' state at one position of the journal, as a ZIP file.

state.json      {"format_version": 1}
ledger.json     jobs, incidents, senders' marks and daemon-wide counts
<table>.arrow   each table of totals, as an Arrow IPC file
"""

import io
import json
import logging
import zipfile
from pathlib import Path

import polars as pl
from pydantic import TypeAdapter

from finitewatch.history.manifest import Manifest, StoreError, newer
from finitewatch.history.tables import FORMAT_VERSION
from finitewatch.stages.state import Ledger, State, empty_tables

_log = logging.getLogger(__name__)

_LEDGER = TypeAdapter(Ledger)


def encode_state(state: State) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("state.json", json.dumps({"format_version": FORMAT_VERSION}))
        archive.writestr("ledger.json", _LEDGER.dump_json(state.ledger))
        for name, table in state.tables.items():
            archive.writestr(f"{name}.arrow", table.write_ipc(None, compression="lz4").getvalue())
    return content.getvalue()


def read_state(path: Path) -> State:
    try:
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("state.json"))["format_version"]
            if version != FORMAT_VERSION:
                raise StoreError(newer(path, version))
            ledger = _LEDGER.validate_json(archive.read("ledger.json"))
            tables = {name: pl.read_ipc(archive.read(f"{name}.arrow")) for name in empty_tables()}
            return State(ledger, tables)
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, NotImplementedError) as error:
        raise StoreError(
            f"{path} is damaged ({error!s:.200}). Move it away to start with history whole, and "
            "with the counts and open incidents empty."
        ) from None


def committed_state(folder: Path, manifest: Manifest) -> State:
    if manifest.state and (folder / manifest.state).exists():
        return read_state(folder / manifest.state)
    if manifest.state:
        _log.warning("%s is gone, so the counts start anew", folder / manifest.state)
    # Both numbers must go on rising. The journal has more bytes than entries.
    return State(Ledger(next_record=manifest.next_record, next_entry=manifest.position))
