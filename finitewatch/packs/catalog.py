"""All the packs of one daemon: the built-in ones, then the user's."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from finitewatch.formula import tree
from finitewatch.packs.pack import Pack, read_pack
from finitewatch.packs.rules import Rules, merge
from finitewatch.settings.yaml_file import SettingsError
from finitewatch.wire.source import Variable

ARCHITECTURE = "gpu_arch"
_BUILT_IN = Path(__file__).with_name("builtin")


class Catalog:
    def __init__(self, packs: Sequence[Pack]) -> None:
        named = {name for pack in packs for name in pack.architectures}
        self._by_architecture = {
            name: merge([p for p in packs if not p.architectures or name in p.architectures])
            for name in sorted(named)
        }
        self._for_others = merge([pack for pack in packs if not pack.architectures])
        self.for_unstated = merge(packs)
        meaning = [
            (
                p.architectures,
                p.variables,
                p.counters,
                [(n, m.tree, m.limits) for n, m in p.metrics.items()],
            )
            for p in packs
        ]
        self.fingerprint = hashlib.sha256(repr(meaning).encode()).hexdigest()
        self._used_variables = {ARCHITECTURE} | {
            node.name
            for pack in packs
            for metric in pack.metrics.values()
            for node in tree.walk(metric.tree)
            if isinstance(node, tree.Variable)
        }

    def rules_for(self, variables: Mapping[str, Variable]) -> Rules:
        """GPUs share counter names but not their meaning, so a stated architecture decides."""
        if ARCHITECTURE not in variables:
            return self.for_unstated
        architecture = str(variables[ARCHITECTURE]).partition(":")[0]  # gfx90a:sramecc+:xnack-
        return self._by_architecture.get(architecture, self._for_others)

    def relevant(self, variables: Mapping[str, Variable]) -> str:
        """A key that is equal for senders whose records are evaluated alike."""
        return repr(sorted(item for item in variables.items() if item[0] in self._used_variables))


def load_catalog(paths: Iterable[Path] = ()) -> Catalog:
    """A folder stands for the YAML files in it, in the order of their names."""
    packs = [read_pack(path, built_in=True) for path in _pack_files(_BUILT_IN)]
    packs += [read_pack(file) for path in paths for file in _pack_files(path)]
    return Catalog(packs)


def _pack_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted([*path.glob("*.yaml"), *path.glob("*.yml")])
    if not files:
        raise SettingsError(f"{path}: the folder holds no .yaml file")
    return files
