"""Profiler files, read whole."""

from types import SimpleNamespace

import polars as pl

from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.folders import find_captures, open_together
from tests.rig.commands import as_json


def opened(path, decimal=None, **facts):
    context = ReadContext(decimal, facts)
    capture = open_together(find_captures(path, context), context)
    frame = pl.concat(map(pl.DataFrame, capture.tables), how="diagonal_relaxed")
    records = frame.to_dict(as_series=False)
    return SimpleNamespace(machine=capture.machine, records=records, remarks=context.remarks)


def written(folder, files):
    """Returns the path of the first."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / next(iter(files))


def times_of(path):
    """Each kernel's launches and mean seconds, as `roofline` gives them."""
    kernels = as_json("roofline", path)["kernels"]
    return {
        k["kernel"]: (k["launches"], k["mean_seconds"] and round(k["mean_seconds"], 12))
        for k in kernels
    }
