"""CSV with the headings that people use, such as `Kernel Name` and `Duration (us)`."""

from pathlib import Path

from finitewatch.files.readers.capture import Capture, Machine, ReadContext
from finitewatch.files.readers.counter_names import canonical
from finitewatch.files.readers.files import Head, Header
from finitewatch.files.readers.generic.plain_csv import plain_tables
from finitewatch.files.readers.text.headings import KERNEL_HEADINGS, heading_of
from finitewatch.protocol.kernel_records import QUANTITIES


def recognises(head: Head) -> bool:
    return _header(head) is not None


def read(path: Path, context: ReadContext) -> Capture:
    return Capture(Machine(), plain_tables(path, _header(Head(path)), context))


def _header(head: Head) -> Header | None:
    """Many tables have a column `Name`, so that alone is not enough."""
    headers = head.headers(*KERNEL_HEADINGS)
    return next((header for header in headers if any(map(_is_quantity, header.cells))), None)


def _is_quantity(cell: str) -> bool:
    heading = heading_of(cell)
    return (heading.quantity if heading else canonical(cell)) in QUANTITIES
