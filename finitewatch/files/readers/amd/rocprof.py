"""results.csv of rocprof v1 and v2, and any other table of theirs with a row per dispatch."""

from pathlib import Path

from finitewatch.files.readers.amd.machine import machine_beside
from finitewatch.files.readers.amd.names import KERNEL_NAMES
from finitewatch.files.readers.amd.wide import wide_tables
from finitewatch.files.readers.capture import Capture, ReadContext
from finitewatch.files.readers.counter_names import is_amd_counter
from finitewatch.files.readers.files import Head


def recognises(head: Head) -> bool:
    header = head.header(*KERNEL_NAMES)
    if header is None:
        return False
    has_id = header.find("Dispatch_ID", "Index", "Start_Timestamp", "BeginNs") is not None
    return has_id or any(map(is_amd_counter, header.cells))


def read(path: Path, context: ReadContext) -> Capture:
    return Capture(machine_beside(path, context), wide_tables(path, context))
