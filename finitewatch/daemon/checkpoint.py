"""The stages' state at one position of the journal, as a ZIP file that is replaced whole.

checkpoint.json   {"format_version": 1, "position": ...}
ledger.json       jobs, senders' marks and daemon-wide counts
<table>.arrow     each table of totals, as an Arrow IPC file
"""

import io
import json
import zipfile
from pathlib import Path

import polars as pl
from pydantic import TypeAdapter

from finitewatch.daemon.errors import StartError
from finitewatch.stages.state import Ledger, State, empty_tables
from finitewatch.storage import write_atomically

FORMAT_VERSION = 1
_LEDGER = TypeAdapter(Ledger)


def save_checkpoint(path: Path, state: State, position: int) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        header = {"format_version": FORMAT_VERSION, "position": position}
        archive.writestr("checkpoint.json", json.dumps(header))
        archive.writestr("ledger.json", _LEDGER.dump_json(state.ledger))
        for name, table in state.tables.items():
            archive.writestr(f"{name}.arrow", table.write_ipc(None, compression="lz4").getvalue())
    write_atomically(path, content.getvalue())


def load_checkpoint(path: Path) -> tuple[State, int]:
    if not path.exists():
        return State(), 0
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read("checkpoint.json"))
            if header["format_version"] != FORMAT_VERSION:
                raise StartError(
                    f"{path} has format version {header['format_version']}, and this finitewatch "
                    f"reads version {FORMAT_VERSION}. Upgrade it, or choose another --data-dir."
                )
            ledger = _LEDGER.validate_json(archive.read("ledger.json"))
            tables = {name: pl.read_ipc(archive.read(f"{name}.arrow")) for name in empty_tables()}
            return State(ledger, tables), int(header["position"])
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, NotImplementedError) as error:
        raise StartError(
            f"{path} is damaged ({error!s:.200}). Move it away to start from what the journal "
            "still holds."
        ) from None
