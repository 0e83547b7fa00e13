"""The rows of an Nsight Compute file, in any of its layouts, as launches and their cells.

ncu writes to the stream that the program writes to, and puts small tables of its own between the
rows. So each line is parsed on its own, and a line that is not a row of the table is skipped.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.files import Header, find_header, numbered_lines, split
from finitewatch.files.readers.nvidia.metrics import metric_name

KERNEL_COLUMNS = ("Kernel Name", "Function Name", "Demangled Name")
_WITH_UNIT = re.compile(r"(.*?)\s*\[([^\[\]]*)\]")
_MODELS = ("device__attribute_display_name", "Device Name")
_MAX_MESSAGES = 3


class Metric(NamedTuple):
    name: str
    unit: str


@dataclass(slots=True, eq=False)
class Launch:
    line: int
    id: str
    kernel: str = ""
    invocations: str = "1"
    facts: dict[str, str] = field(default_factory=dict)  # "cc" and "model"


class Row(NamedTuple):
    line: int
    launch: Launch
    metrics: Sequence[Metric]
    cells: Sequence[str]


def is_table(header: Header) -> bool:
    return header.has("ID") or header.has("Invocations", "Metric Name")


def rows_of(path: Path, context: ReadContext) -> Iterator[Row]:
    """Runs may have been joined into one file, each with its header."""
    layout: _Table | _Transposed | None = None
    messages: list[str] = []
    for number, line in numbered_lines(path, context.progress):
        if line.startswith(("==", '"==')):
            if "==ERROR==" in line or "==WARNING== No kernels" in line:
                messages.append(f"{path}:{number}: ncu said: {line.strip()[:200]}")
            continue
        header = find_header([(number, line)], KERNEL_COLUMNS)
        if header and is_table(header):
            layout = _Table(path, header)
            continue
        if start := re.match(r'\ufeff?[,;\t]*"?id"?([,;\t])"?\d', line, re.IGNORECASE):
            layout = _Transposed(start[1])
        if not line.endswith("\n") and layout:
            if line.count('"') % 2:
                raise ReadError(f"{path}:{number}: a quote is never closed; is the file cut short?")
            context.note_missing_newline(path, number)
        if layout:
            yield from layout.rows(number, line)
    if layout is None:
        cause = "ncu wrote no table. Was it run with --csv, and did it profile a kernel?"
        raise ReadError("\n".join([f"{path}:1: {cause}", *messages[:_MAX_MESSAGES]]))
    for message in messages[:_MAX_MESSAGES]:
        context.remark(message)


def _labelled(cell: str) -> Metric:
    found = _WITH_UNIT.fullmatch(cell)
    return Metric(found[1], found[2]) if found else Metric(cell, "")


def _is_raw_metric(metric: Metric) -> bool:
    return "__" in metric.name and ":" not in metric.name


def _named(metric: Metric) -> Metric:
    return Metric(metric_name(*metric) or metric.name, metric.unit)


class _Table:
    """A row per launch (raw), per launch and metric (details), or per kernel and metric."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._header = path, header
        find = header.find
        self._kernel = find(*KERNEL_COLUMNS) or 0
        self._id, self._invocations = find("ID"), find("Invocations")
        self._facts = {"cc": find("CC"), "model": find(*_MODELS)}
        self._name, self._unit = find("Metric Name"), find("Metric Unit")
        self._body, self._value = find("Body Item Label"), find("Metric Value", "Average")
        identity = ("ID",) if header.has("ID") else ("Block Size", "Grid Size", "Device")
        places = (find(name) for name in ("Process ID", *identity))
        self._identity = [self._kernel, *(place for place in places if place is not None)]
        self._launches: dict[tuple[str, ...], Launch] = {}
        self._known: dict[tuple[str, str, bool], list[Metric]] = {}
        labelled = dict(enumerate(map(_labelled, header.cells)))
        self._wide = {i: _named(metric) for i, metric in labelled.items() if _is_raw_metric(metric)}
        self._metrics = list(self._wide.values())
        if self._name is not None and self._value is None:
            raise ReadError(f"{path}:{header.line}: there is no Metric Value column")
        # A details page leaves out the cells of rules where a row has none.
        self._width = len(header.cells) if self._value is None else self._value + 1

    def rows(self, number: int, line: str) -> Iterator[Row]:
        cells = split(line, self._header.delimiter)
        if not any(cells):
            return
        first = cells[self._id or 0] if len(cells) > (self._id or 0) else ""
        if not first and self._wide and not self._launches:
            units = dict(enumerate(cells))
            self._metrics = [Metric(m.name, units.get(i) or m.unit) for i, m in self._wide.items()]
            return
        if not re.fullmatch(r"\d[\d.,]*", first):
            if len(cells) >= max(self._width, 2) and cells[1].isdigit() and cells[self._kernel]:
                raise ReadError(f"{self._path}:{number}: {first!r:.40} is no launch's ID")
            return
        if len(cells) < self._width:
            has_process = len(cells) > self._kernel and cells[1].isdigit()
            if has_process or not line.endswith("\n"):
                raise ReadError(
                    f"{self._path}:{number}: the row has {len(cells)} cells and needs "
                    f"{self._width}; is the file cut short?"
                )
            return
        if re.fullmatch(r"[\d.,e+-]+", cells[self._kernel]):
            return  # the program's own row of numbers
        launch = self._launch(number, cells)
        if self._name is None or self._value is None:
            yield Row(number, launch, self._metrics, [cells[index] for index in self._wide])
            return
        label, value = cells[self._name], cells[self._value]
        if label.lower() == _MODELS[0]:
            launch.facts["model"] = value
        in_body = self._body is not None and bool(cells[self._body])
        key = label, "" if self._unit is None else cells[self._unit], in_body
        if key not in self._known:
            name = label and metric_name(label, key[1], in_body=in_body)
            self._known[key] = [Metric(name, key[1])] if name else []  # a rule has no name
        yield Row(number, launch, self._known[key], [value] * len(self._known[key]))

    def _launch(self, number: int, cells: list[str]) -> Launch:
        key = tuple(cells[index] for index in self._identity)
        if key not in self._launches:
            self._launches[key] = Launch(
                number,
                "" if self._id is None else cells[self._id],
                cells[self._kernel],
                "1" if self._invocations is None else cells[self._invocations],
                {
                    name: cells[index]
                    for name, index in self._facts.items()
                    if index is not None and index < len(cells)
                },
            )
        return self._launches[key]


class _Transposed:
    """The user interface's export: a row per metric, and a column or a block per launch."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self._launches: list[Launch] = []

    def rows(self, number: int, line: str) -> Iterator[Row]:
        label, *cells = split(line.lstrip(self._delimiter), self._delimiter) or [""]
        metric = _labelled(label)
        key = metric.name.lower()
        if key == "id":
            self._launches = [Launch(number, cell) for cell in cells if cell]
        for launch, cell in zip(self._launches, cells, strict=False):
            if key in map(str.lower, KERNEL_COLUMNS):
                launch.kernel = launch.kernel or cell
            elif key in map(str.lower, _MODELS):
                launch.facts["model"] = cell
            if _is_raw_metric(metric):
                yield Row(number, launch, [_named(metric)], [cell])
            elif key == "id":
                yield Row(number, launch, [], [])
