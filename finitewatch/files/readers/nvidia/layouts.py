"""The rows of an Nsight Compute file, in any of its layouts, as launches and their cells.

ncu writes to the stream that the program writes to, and puts small tables of its own between the
rows. So each line is parsed on its own, and a line that is not a row of the table is skipped.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from finitewatch.files.readers import files
from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.files import Header, find_header, split
from finitewatch.files.readers.nvidia.metrics import metric_name

KERNEL_COLUMNS = ("Kernel Name", "Function Name", "Demangled Name")
Facts = dict[str, dict[str, None]]  # the values of "cc" and of "model", in the order of the file

_WITH_UNIT = re.compile(r"(.*?)\s*\[([^\[\]]*)\]")
_TRANSPOSED = re.compile(r'\ufeff?[,;\t]*"?id"?([,;\t])"?\d', re.IGNORECASE)
_ID, _NUMBER = re.compile(r"\d[\d.,]*"), re.compile(r"[\d.,e+-]+")
_MODELS = ("device__attribute_display_name", "Device Name")
_MAX_MESSAGES = 3


@dataclass(slots=True, eq=False)
class Metric:
    name: str
    unit: str  # a raw page's row of units may come after the values
    place: object  # where a launch has it, such as a section and a label
    run: int  # the line of its table's header


class Launch(NamedTuple):
    identity: tuple[object, ...]
    id: str
    kernel: str
    invocations: str = "1"


class Row(NamedTuple):
    line: int
    launch: Launch
    metrics: Sequence[Metric]
    cells: Sequence[str]


def is_table(header: Header) -> bool:
    return header.has("ID") or header.has("Invocations", "Metric Name")


def rows_of(path: Path, context: ReadContext, facts: Facts) -> Iterator[Row]:
    """Runs may have been joined into one file, each with its header."""
    layout: _Table | _Transposed | None = None
    messages: list[str] = []
    for number, line in _numbered_lines(path, context):
        if line.startswith(("==", '"==')):
            if "==ERROR==" in line or "==WARNING== No kernels" in line:
                messages.append(f"{path}:{number}: ncu said: {line.strip()[:200]}")
            continue
        header = find_header([(number, line)], KERNEL_COLUMNS) if " name" in line.lower() else None
        start = _TRANSPOSED.match(line)
        if layout and (start or (header and is_table(header))):
            yield from layout.last_rows()
        if header and is_table(header):
            layout = _Table(path, header, facts)
            continue
        if start:
            layout = _Transposed(start[1], number, facts)
        if not line.endswith("\n") and layout:
            if line.count('"') % 2:
                raise ReadError(f"{path}:{number}: a quote is never closed; is the file cut short?")
            context.note_missing_newline(path, number)
        if layout and (row := layout.row(number, line)):
            yield row
    if layout is None:
        cause = "ncu wrote no table. Was it run with --csv, and did it profile a kernel?"
        raise ReadError("\n".join([f"{path}:1: {cause}", *messages[:_MAX_MESSAGES]]))
    yield from layout.last_rows()
    for message in messages[:_MAX_MESSAGES]:
        context.remark(message)


def _numbered_lines(path: Path, context: ReadContext) -> Iterator[tuple[int, str]]:
    """The lines keep their newlines."""
    number = 0
    for piece in files.whole_lines(path, files.text_blocks(path, context.progress)):
        for line in re.findall(r"[^\n]*\n|[^\n]+", context.decode(path, piece, number + 1)):
            number += 1
            yield number, line


def _labelled(cell: str) -> tuple[str, str]:
    found = _WITH_UNIT.fullmatch(cell)
    return (found[1], found[2]) if found else (cell, "")


def _raw_metric(cell: str, place: object, run: int) -> Metric | None:
    label, unit = _labelled(cell)
    if "__" not in label or ":" in label:
        return None
    return Metric(metric_name(label, unit) or label, unit, place, run)


class _Table:
    """A row per launch (raw), per launch and metric (details), or per kernel and metric."""

    def __init__(self, path: Path, header: Header, facts: Facts) -> None:
        self._path, self._header, self._run, self._facts = path, header, header.line, facts
        find = header.find
        self._kernel = find(*KERNEL_COLUMNS) or 0
        self._id, self._invocations = find("ID"), find("Invocations")
        self._fact_columns = {"cc": find("CC"), "model": find(*_MODELS)}
        self._name, self._unit = find("Metric Name"), find("Metric Unit")
        self._section, self._body = find("Section Name"), find("Body Item Label")
        self._value = find("Metric Value", "Average")
        identity = ("ID",) if header.has("ID") else ("Block Size", "Grid Size", "Device")
        places = (find(name) for name in ("Process ID", *identity))
        self._identity = [self._kernel, *(place for place in places if place is not None)]
        self._launch = Launch((), "", "")  # of the last row
        self._known: dict[tuple[str, ...], list[Metric]] = {}
        self._wide = {
            index: metric
            for index, cell in enumerate(header.cells)
            if (metric := _raw_metric(cell, index, self._run))
        }
        self._metrics = list(self._wide.values())
        self._has_units = self._has_rows_since_units = False
        if self._name is not None and self._value is None:
            raise ReadError(f"{path}:{header.line}: there is no Metric Value column")
        # A details page leaves out the cells of rules where a row has none.
        self._width = len(header.cells) if self._value is None else self._value + 1

    def row(self, number: int, line: str) -> Row | None:
        cells = split(line, self._header.delimiter)
        if not any(cells) or not self._is_launch(number, line, cells):
            return None
        self._has_rows_since_units = True
        launch = self._launch_of(cells)
        if self._name is None or self._value is None:
            return Row(number, launch, self._metrics, [cells[index] for index in self._wide])
        label, value = cells[self._name], cells[self._value]
        key = tuple(
            "" if i is None else cells[i]
            for i in (self._section, self._body, self._name, self._unit)
        )
        if key not in self._known:
            name = label and metric_name(label, key[3], in_body=bool(key[1]))
            # A rule has no name.
            self._known[key] = [Metric(name, key[3], key[:3], self._run)] if name else []
        if label.lower() == _MODELS[0]:
            self._facts["model"][value] = None
        return Row(number, launch, self._known[key], [value] * len(self._known[key]))

    def last_rows(self) -> Iterator[Row]:
        yield from ()

    def _is_launch(self, number: int, line: str, cells: list[str]) -> bool:
        first = cells[self._id or 0] if len(cells) > (self._id or 0) else ""
        if not first and self._wide:
            self._note_units(number, dict(enumerate(cells)))
        if not _ID.fullmatch(first):
            if len(cells) >= max(self._width, 2) and cells[1].isdigit() and cells[self._kernel]:
                raise ReadError(f"{self._path}:{number}: {first!r:.40} is no launch's ID")
            return False
        if len(cells) < self._width:
            has_process = len(cells) > self._kernel and cells[1].isdigit()
            if has_process or not line.endswith("\n"):
                raise ReadError(
                    f"{self._path}:{number}: the row has {len(cells)} cells and needs "
                    f"{self._width}; is the file cut short?"
                )
            return False
        return not _NUMBER.fullmatch(cells[self._kernel])  # the program's own row of numbers

    def _note_units(self, number: int, cells: dict[int, str]) -> None:
        """Sorting moves the row of units. A second one begins a run that has lost its header."""
        units = {index: cells.get(index, "") for index in self._wide}
        if not any(units.values()) or any(map(_NUMBER.fullmatch, units.values())):
            return  # such as a row of sums
        if self._has_units:
            if not self._has_rows_since_units and any(
                u and u != self._wide[i].unit for i, u in units.items()
            ):
                raise ReadError(
                    f"{self._path}:{number}: this is a second row of units, so each launch's units "
                    "are unknown. Do not sort runs that have been joined."
                )
            self._run = number
            self._wide = {index: replace(each, run=number) for index, each in self._wide.items()}
            self._metrics = list(self._wide.values())
        for index, metric in self._wide.items():
            metric.unit = units[index] or metric.unit
        self._has_units, self._has_rows_since_units = True, False

    def _launch_of(self, cells: list[str]) -> Launch:
        identity = (self._run, *[cells[index] for index in self._identity])
        if identity != self._launch.identity:
            self._launch = Launch(
                identity,
                "" if self._id is None else cells[self._id],
                cells[self._kernel],
                "1" if self._invocations is None else cells[self._invocations],
            )
            for name, index in self._fact_columns.items():
                if index is not None and index < len(cells):
                    self._facts[name][cells[index]] = None
        return self._launch


class _Transposed:
    """The user interface's export: a row per metric, and a column or a block per launch."""

    def __init__(self, delimiter: str, line: int, facts: Facts) -> None:
        self._delimiter, self._line, self._facts = delimiter, line, facts
        self._ids: list[str] = []
        self._kernels: dict[int, str] = {}
        self._rows: list[tuple[int, Metric, list[str]]] = []

    def row(self, number: int, line: str) -> None:
        """A launch's name may come after its values, so all wait for `last_rows`."""
        label, *cells = split(line.lstrip(self._delimiter), self._delimiter) or [""]
        key = _labelled(label)[0].lower()
        if key == "id":
            self._ids = [cell for cell in cells if cell]
        cells = cells[: len(self._ids)]
        if key in map(str.lower, KERNEL_COLUMNS):
            self._kernels = {i: cell for i, cell in enumerate(cells) if cell} | self._kernels
        elif key in map(str.lower, _MODELS):
            self._facts["model"] |= dict.fromkeys(cells)
        if metric := _raw_metric(label, number, 0):
            self._rows.append((number, metric, cells))

    def last_rows(self) -> Iterator[Row]:
        launches = [
            Launch((self._line, index), each, self._kernels.get(index, ""))
            for index, each in enumerate(self._ids)
        ]
        yield from (Row(self._line, launch, [], []) for launch in launches)
        for number, metric, cells in self._rows:
            for launch, cell in zip(launches, cells, strict=False):
                yield Row(number, launch, [metric], [cell])
