"""All the packs of one daemon or one analysis: the built-in ones, then the user's."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from finitewatch.metrics.formula import tree
from finitewatch.metrics.packs import architectures
from finitewatch.metrics.packs.architectures import ASSUMED, STATED
from finitewatch.metrics.packs.norm import Norm
from finitewatch.metrics.packs.pack import PACK_KEYS, Metric, Pack, read_pack
from finitewatch.metrics.packs.panels import TOP_KEY, Panels
from finitewatch.metrics.packs.peaks import roof_for
from finitewatch.metrics.packs.rules import Rules, check_types, merge
from finitewatch.protocol.source import Ceilings, Variable
from finitewatch.yaml_file import SettingsError, read_yaml

_BUILT_IN = Path(__file__).with_name("builtin")
_ARCHITECTURE_FOLDER = re.compile(r"gfx[0-9a-f]+x?")
_MAX_CACHED_RULES = 32


class Catalog:
    def __init__(
        self, packs: Sequence[Pack], panels: Sequence[Panels] = (), norm: Norm = Norm.PER_KERNEL
    ) -> None:
        self.packs, self.panels, self._norm = packs, panels, norm
        self._gpus = [gpu for pack in packs for gpu in pack.gpus]
        self._rules: dict[object, Rules] = {}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the formulas and limits. It is stored, and a change resets windows' metrics."""
        definitions = [
            (
                p.architectures,
                p.variables,
                p.counters,
                [(n, m.tree, m.limits) for n, m in p.metrics.items()],
            )
            for p in self.packs
        ]
        formulas = [
            (panels.architectures, table.id, table.template, row.name, row.level, cell[:2])
            for panels in self.panels
            for table in panels.tables
            for row in table.rows
            for cell in row.cells
        ]
        return hashlib.sha256(repr((definitions, formulas)).encode()).hexdigest()

    @cached_property
    def used_variables(self) -> set[str]:
        return {STATED, ASSUMED}.union(*(panels.variables for panels in self.panels)) | {
            node.name
            for pack in self.packs
            for metric in pack.metrics.values()
            for node in tree.walk(metric.tree)
            if isinstance(node, tree.Variable)
        }

    def rules_for(self, variables: Mapping[str, Variable]) -> Rules:
        """GPUs share counter names but not their meaning, so the architecture decides."""
        stated = architectures.stated(variables)
        likely = stated or str(variables.get(ASSUMED, ""))
        chosen = [
            index
            for index, pack in enumerate(self.packs)
            if not pack.architectures
            or architectures.fits(likely, pack.architectures)
            or not (stated or pack.built_in)
        ]
        facts = {k: v for i in chosen for k, v in self.packs[i].variables.items()} | dict(variables)
        panels = [
            each
            for each in self.panels
            if not each.architectures
            or architectures.fits(likely, each.architectures)
            or (not stated and len(self.panels) == 1)
        ]
        key = (*chosen, *((id(each), each.shape(facts)) for each in panels))
        rules = self._rules.get(key)
        if rules is None:
            expanded = [each.expand(facts, self._norm) for each in panels]
            rules = merge([*(self.packs[index] for index in chosen), *expanded])
            # Replace the dict instead of changing it, because other threads read it.
            self._rules = dict([*self._rules.items(), (key, rules)][-_MAX_CACHED_RULES:])
        return rules

    def _for_each_architecture(self) -> Iterator[Rules]:
        named = {name for pack in self.packs for name in pack.architectures}
        named.update(name for panels in self.panels for name in panels.architectures)
        counts = {name: 1 for panels in self.panels for name in panels.counts}
        yield self.rules_for(counts)
        for name in sorted({re.sub(r"[?*]|\[.*\]", "2", pattern) for pattern in named}):
            yield self.rules_for({**counts, STATED: name})
            if any(pack.architectures and not pack.built_in for pack in self.packs):
                yield self.rules_for({**counts, ASSUMED: name})

    def listing(self) -> list[tuple[Metric, str | None]]:
        """Every metric, with one copy of each template, and the reason if it is not streamable."""
        found = {
            (metric.place, name): (metric, rules.not_streamable.get(name))
            for rules in self._for_each_architecture()
            for name in rules.listed
            if (metric := rules.metrics[name]).tree != tree.Absent() or not metric.cell
        }
        return list(found.values())

    def check(self) -> None:
        """Raises now the errors that would otherwise appear with some GPU's first records."""
        check_types(metric for metric, _ in self.listing() if metric.cell)

    def evaluation_key(self, variables: Mapping[str, Variable]) -> str:
        """A key that is equal for senders whose records are evaluated in the same way."""
        return repr(sorted(item for item in variables.items() if item[0] in self.used_variables))

    def roof(
        self, model: str | None, variables: Mapping[str, Variable], given: Ceilings | None
    ) -> Ceilings | None:
        return roof_for(self._gpus, model, variables, given)


def load_catalog(paths: Iterable[Path] = ()) -> Catalog:
    catalog = Catalog(*read_packs(paths))
    catalog.check()
    return catalog


def read_packs(paths: Iterable[Path]) -> tuple[list[Pack], list[Panels]]:
    """A folder stands for the YAML files in it, in the order of their names."""
    packs, panels = list(_built_in()), []
    for path in (each for given in paths for each in _by_architecture(given)):
        documents = [read_yaml(file, is_lenient=_is_panel) for file in _pack_files(path)]
        if panel_files := [each for each in documents if TOP_KEY in each.content]:
            folder = panel_files[0].path.resolve().parent.name
            is_named = _ARCHITECTURE_FOLDER.fullmatch(folder)
            panels.append(Panels(panel_files, (re.sub("x$", "?", folder),) if is_named else ()))
            documents = [each for each in documents if PACK_KEYS & each.content.keys()]
        packs += map(read_pack, documents)
    return packs, panels


def _is_panel(text: str) -> bool:
    return re.search(rf"^['\"]?{TOP_KEY}['\"]?\s*:", text, re.MULTILINE) is not None


@lru_cache(maxsize=1)
def _built_in() -> list[Pack]:
    documents = (read_yaml(path, is_lenient=lambda _: True) for path in _pack_files(_BUILT_IN))
    return [read_pack(document, built_in=True) for document in documents]


def _by_architecture(path: Path) -> list[Path]:
    """rocprof-compute's analysis_configs has a folder of panels for each architecture."""
    below = sorted(path.glob("gfx*/"))
    return [each for each in below if _ARCHITECTURE_FOLDER.fullmatch(each.name)] or [path]


def _pack_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted([*path.glob("*.yaml"), *path.glob("*.yml")])
    if not files:
        raise SettingsError(f"{path}: the folder holds no .yaml file")
    return files
