"""The SQLite export of Nsight Systems.

It also holds the job's command line and environment. Only kernels and the GPU's model are read.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import polars as pl

from finitewatch.files.readers.capture import Capture, Machine, ReadContext, to_tables
from finitewatch.files.readers.errors import ExportError, ReadError
from finitewatch.files.readers.files import GZIP, Head
from finitewatch.protocol.kernel_records import DURATION, KERNEL, TIME_SOURCE
from finitewatch.protocol.limits import MAX_NAME_CHARS

_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_GRAPHS = "Profile with --cuda-graph-trace=node to see the kernels of CUDA graphs."
_ROWS_PER_FRAME = 100_000


def recognises(head: Head) -> bool:
    if not head.bytes.startswith(b"SQLite format 3\0") or b"StringIds" not in head.bytes:
        return False
    with head.path.open("rb") as file:
        if file.read(2) == GZIP:
            raise ExportError(f"{head.path}: a database cannot be read gzipped; unpack it")
    with _opened(head.path) as database:
        if (
            _KERNELS not in _tables(database)
            or not database.execute(f"SELECT 1 FROM {_KERNELS}").fetchone()
        ):
            raise ExportError(
                f"{head.path}: the export has no kernel. Profile with --trace=cuda. {_GRAPHS}"
            )
    return True


def read(path: Path, context: ReadContext) -> Capture:
    with _opened(path) as database:
        tables = _tables(database)
        if "CUPTI_ACTIVITY_KIND_GRAPH_TRACE" in tables:
            context.remark(f"{path}: whole CUDA graphs were traced, and are left out. {_GRAPHS}")
        gpus = (
            database.execute("SELECT name FROM TARGET_INFO_GPU")
            if "TARGET_INFO_GPU" in tables
            else ()
        )
        models = {str(name)[:MAX_NAME_CHARS] for (name,) in gpus if name}
    machine = Machine(gpu_model=models.pop() if len(models) == 1 else None)
    return Capture(machine, to_tables(_frames(path, context)))


def _tables(database: sqlite3.Connection) -> set[str]:
    return {name for (name,) in database.execute("SELECT name FROM sqlite_master")}


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            yield database
    except sqlite3.Error as error:
        raise ReadError(f"{path}: the database is damaged or cut short: {error}") from None


def _frames(path: Path, context: ReadContext) -> Iterator[pl.DataFrame]:
    with _opened(path) as database:
        (launches,) = database.execute(f"SELECT count(*) FROM {_KERNELS}").fetchone()
        columns = {row[1] for row in database.execute(f"PRAGMA table_info({_KERNELS})")}
        name = "demangledName" if "demangledName" in columns else "shortName"
        used = f"SELECT id, value FROM StringIds WHERE id IN (SELECT {name} FROM {_KERNELS})"
        names = {key: str(text) for key, text in database.execute(used) if text}
        rows = database.execute(f'SELECT {name}, "end" - start FROM {_KERNELS}')
        while batch := rows.fetchmany(_ROWS_PER_FRAME):
            keys, durations = zip(*batch, strict=True)
            if unnamed := set(keys) - names.keys():
                raise ReadError(
                    f"{path}: StringIds lacks the name {unnamed.pop()!r:.40} of a kernel"
                )
            kernels = pl.Series(keys).replace_strict(names, return_dtype=pl.String)
            frame = pl.DataFrame(
                {KERNEL: kernels, DURATION: pl.Series(durations, dtype=pl.Float64)}
            )
            yield frame.with_columns(pl.lit("device").alias(TIME_SOURCE))
            if context.progress:
                context.progress(path.stat().st_size * len(batch) // launches)
