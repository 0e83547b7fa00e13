"""rocprof-compute's panel files, read as a pack with a metric for each cell of their tables."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from finitewatch.metrics.formula import tree
from finitewatch.metrics.formula.errors import FormulaError
from finitewatch.metrics.formula.parser import parse
from finitewatch.metrics.formula.printer import show
from finitewatch.metrics.packs.norm import Norm
from finitewatch.metrics.packs.pack import Cell, Limits, Metric, Pack
from finitewatch.metrics.packs.panel_composites import expanded
from finitewatch.metrics.packs.panel_variables import substitute
from finitewatch.protocol.kernel_records import PASS_FILES, of_pass
from finitewatch.protocol.source import Variable
from finitewatch.yaml_file import Document, KeyPath, SettingsError

TOP_KEY = "Panel Config"

_USUAL_COPIES, _MAX_COPIES = 128, 256
_TEXT_TITLES = re.compile(
    r"units?|xfer|coherency|type|transaction|tips|alias|description|comments?|notes?", re.IGNORECASE
)
_BOX_PLOT_COLUMNS = {
    "Min": "MIN({})",
    "Q1": "QUANTILE({}, 0.25)",
    "Median": "MEDIAN({})",
    "Q3": "QUANTILE({}, 0.75)",
    "Max": "MAX({})",
}
_OUTERMOST = re.compile(r"(AVG|MIN|MAX|STD|MEDIAN)\((.*)\)|(QUANTILE)\((.*), (0\.\d+)\)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class _Row:
    name: str
    unit: str
    level: str | None  # the pass that its counters come from
    cells: tuple[tuple[str, str, str], ...]  # column, formula and place


@dataclass(frozen=True, slots=True)
class _Table:
    id: int
    title: str
    rows: tuple[_Row, ...]
    template: tuple[str, str] | None  # the token in the rows, and how many copies to make
    has_sums: bool  # whether its file uses SUM, which only later releases do


class Panels:
    def __init__(self, documents: Sequence[Document], architectures: tuple[str, ...]) -> None:
        self.architectures = architectures
        self.tables = [table for document in documents for table in _tables(document)]
        if not any(table.rows for table in self.tables):
            raise SettingsError(f"{documents[0].path}:1: the panels have no metric_table with rows")
        formulas = " ".join(c[1] for t in self.tables for row in t.rows for c in row.cells)
        self.counts = {
            t.template[1][1:] for t in self.tables if t.template and "$" in t.template[1]
        }
        self.variables = {PASS_FILES, *self.counts} | {
            name
            for norm in Norm
            for used in set(re.findall(r"\$\w+", formulas))
            for name in re.findall(r"\$(\w+)", substitute(used, norm, has_sums=False))
        }

    @property
    def cells(self) -> int:
        """The number of cells on the GPU with the most memory channels."""
        return sum(
            len(row.cells) * (_USUAL_COPIES if table.template else 1)
            for table in self.tables
            for row in table.rows
        )

    def shape(self, variables: Mapping[str, Variable]) -> tuple[object, ...]:
        """A cache key: everything that `expand` reads from the variables."""
        return PASS_FILES in variables, *(_copies(table, variables) for table in self.tables)

    def expand(self, variables: Mapping[str, Variable], norm: Norm) -> Pack:
        metrics = {}
        for table in self.tables:
            for position, row in enumerate(_rows(table, _copies(table, variables))):
                unit = re.sub(r"^\((.*?)\s*\+\s*\$normUnit\)$", r"\1 $normUnit", row.unit)
                unit = unit.replace("$normUnit", norm.replace("_", " "))
                number = f"{table.id // 100}.{table.id % 100}.{position}"
                for column, formula, place in row.cells:
                    cell = Cell(table.id, table.title, number, row.name, column)
                    name = f"{cell.label}:{column}"
                    try:
                        text = _for_pass(formula, row.level, has_files=PASS_FILES in variables)
                        text = substitute(text, norm, has_sums=table.has_sums)
                        parsed = _parse(text)
                    except FormulaError as error:
                        raise SettingsError(f"{place}: {name}, {_fault(formula, error)}") from None
                    metrics[name] = Metric(name, text, parsed, unit, Limits(), place, False, cell)
        return Pack(self.architectures, {}, metrics, {})


def _fault(formula: str, error: FormulaError) -> str:
    """Points into the formula as written, unless the error came from a substitution."""
    try:
        parse(formula)
    except FormulaError as own:
        return own.pointing_into(formula)
    return error.cause


@lru_cache(maxsize=64)
def _parse_once(text: str) -> tree.Node:
    return parse(text)


def _parse(text: str) -> tree.Node:
    """A row's columns are aggregates of one long argument, which is then parsed only once."""
    if found := _OUTERMOST.fullmatch(text):
        function, argument = found[1] or found[3], found[2] or found[4] or ""
        more = (tree.Number(float(found[5])),) if found[5] else ()
        try:
            return tree.Call((_parse_once(f"    {argument}"), *more), function)
        except FormulaError:
            pass  # as in `MAX(a, b)` or `AVG(a) / AVG(b)`
    return parse(text)


def _for_pass(formula: str, level: str | None, *, has_files: bool) -> str:
    """Renames the counters to the columns of the pass `level`.

    A capture without a file per pass has one table, in which only accumulators have such names.
    """

    def renamed(node: tree.Node) -> tree.Node | None:
        if not isinstance(node, tree.Name) or level is None:
            return None
        name = of_pass(level, node.name)
        return tree.Name(name) if has_files or name.endswith("_ACCUM") else node

    if level is None or level == "pmc_perf":
        return formula
    return show(tree.rewrite(parse(formula), renamed))


def _copies(table: _Table, variables: Mapping[str, Variable]) -> int:
    if table.template is None:
        return 1
    bound = table.template[1]
    count = variables.get(bound[1:], 0) if bound.startswith("$") else int(bound)
    return 0 if isinstance(count, str) else int(min(max(count, 0), _MAX_COPIES))


def _rows(table: _Table, copies: int) -> Iterator[_Row]:
    token = table.template[0] if table.template else None
    for row in table.rows:
        if token is None or token not in row.name:
            yield row
            continue
        for index in map(str, range(copies)):
            cells = tuple((c, formula.replace(token, index), p) for c, formula, p in row.cells)
            yield replace(row, name=row.name.replace(token, index), cells=cells)


def _tables(document: Document) -> Iterator[_Table]:
    _value_at(document, (TOP_KEY,), dict)
    sources = _value_at(document, (TOP_KEY, "data source"), list)
    has_sums = "SUM(" in repr(sources)
    for index, source in enumerate(sources):
        if not isinstance(source, dict) or "metric_table" not in source:
            continue
        keys = (TOP_KEY, "data source", index, "metric_table")
        table = _value_at(document, keys, dict)
        if not re.fullmatch("[0-9]{1,9}", str(table.get("id"))):
            raise SettingsError(f"{document.place(*keys, 'id')}: a table's id is a whole number")
        metrics = _value_at(document, (*keys, "metric"), dict)
        header = _value_at(document, (*keys, "header"), dict)
        if metrics and len(header) < 2:
            raise SettingsError(f"{document.place(*keys)}: the table has no header")
        is_box = "simple_box" in str([table.get(key) for key in ("cli_style", "style")])
        rows = tuple(
            _row(document, (*keys, "metric", name), header, is_box=is_box)
            for name in metrics
            if name != "placeholder_range"
        )
        template = _template(document, (*keys, "metric", "placeholder_range"))
        yield _Table(int(table["id"]), str(table.get("title") or ""), rows, template, has_sums)


def _template(document: Document, keys: KeyPath) -> tuple[str, str] | None:
    for token, bound in _value_at(document, keys, dict).items():
        if not re.fullmatch(r"\$\w+|[0-9]{1,9}", str(bound)):
            raise SettingsError(
                f"{document.place(*keys, token)}: expected a $variable or a whole number"
            )
        return token, bound
    return None


def _row(document: Document, keys: KeyPath, header: dict[str, Any], *, is_box: bool) -> _Row:
    given = _value_at(document, keys, dict)
    spelled = [key for key in given if key != "coll_level"]
    unit, cells = "", {}
    for position, (key, title) in enumerate(list(header.items())[1:]):
        # The profiler matches columns by position, and some rows spell a key differently.
        if key not in given and position < len(spelled) and spelled[position] not in header:
            key = spelled[position] if not spelled[position].startswith("_") else key
        text = _value_at(document, (*keys, key), str).strip()
        if str(title).lower() in ("unit", "units"):
            unit = "" if text == "None" else text
        elif not _TEXT_TITLES.fullmatch(str(title)):
            place = document.place(*keys, key)
            try:
                text = text and expanded(str(keys[-1]), key, _value_at(document, keys[:-1], dict))
            except ValueError as error:
                raise SettingsError(f"{place}: {keys[-1]}: {error}") from None
            cells[str(title)] = text or "None", place
    for title, (text, place) in list(cells.items()):
        if text.lower() in ("true", "false"):  # a percentage of the peak, since 2026
            cells[title] = _share_of_peak(cells) if text.lower() == "true" else "None", place
    if is_box and cells:
        text, place = next(iter(cells.values()))
        cells = {title: (form.format(text), place) for title, form in _BOX_PLOT_COLUMNS.items()}
    level = _value_at(document, (*keys, "coll_level"), str) or None
    return _Row(str(keys[-1]), unit, level, tuple((title, *cell) for title, cell in cells.items()))


def _share_of_peak(cells: Mapping[str, tuple[str, str]]) -> str:
    value, peak = (
        next((cells[title][0] for title in titles if title in cells), "None")
        for titles in (("Avg", "Value"), ("Peak", "Peak (Empirical)"))
    )
    return f"100 * ({value}) / ({peak}) if ({peak}) != 0 else None"


def _value_at(document: Document, keys: KeyPath, kind: type) -> Any:
    """The value at `keys`, or an empty `kind` if the key is missing or has no value."""
    value: Any = document.content
    for key in keys:
        value = value[key] if isinstance(key, int) else value.get(key)
        if value is None:
            return kind()
    if not isinstance(value, kind):
        wanted = {"dict": "keys and values", "list": "a list", "str": "text"}[kind.__name__]
        raise SettingsError(f"{document.place(*keys)}: expected {wanted}, found {value!r:.60}")
    return value
