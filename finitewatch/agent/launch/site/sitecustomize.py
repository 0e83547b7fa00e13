"""Python imports this file at start-up in every process under `finitewatch run`.

It attaches finitewatch when the job imports PyTorch or JAX, and runs the job's own
`sitecustomize`, which it shadows. It must load in any version of Python, and where finitewatch is
not installed.
"""

from __future__ import annotations

import os
import sys
from importlib import machinery, util

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_HOME = os.path.normpath(os.path.join(_HERE, "../../../.."))  # contains `finitewatch/`
_ATTACH = {"torch": "attach", "jax": "attach_jax"}


class _LauncherPackageFinder:
    """Imports finitewatch and the client's libraries from the launcher's environment."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "finitewatch":
            return machinery.PathFinder.find_spec(name, [_HOME])
        version, _, folders = os.environ.get("FINITEWATCH_LIBRARIES", "").partition(os.pathsep)
        if name in ("zmq", "pyarrow", "numpy") and version == sys.implementation.cache_tag:
            return machinery.PathFinder.find_spec(name, folders.split(os.pathsep))
        return None


class _FrameworkImportHook:
    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _ATTACH or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = util.find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if isinstance(loader, machinery.SourceFileLoader):  # each module has its own such loader
            loader.__dict__["exec_module"] = lambda module: self._load(loader, module)
        return spec

    def _load(self, loader: Any, module: Any) -> None:
        del loader.exec_module
        loader.exec_module(module)
        _attach(module.__name__)


def _attach(framework: str) -> None:
    try:
        if sys.version_info < (3, 11):  # noqa: UP036
            raise RuntimeError("Python 3.11 or later is needed")
        sys.meta_path.append(_LauncherPackageFinder())
        from finitewatch.agent import api

        getattr(api, _ATTACH[framework])()
    except Exception as error:
        sys.stderr.write(f"finitewatch cannot watch process {os.getpid()}: {error!r}\n")


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    for _name in _ATTACH.keys() & sys.modules.keys():  # a .pth file has already imported it
        _attach(_name)
    sys.meta_path.insert(0, _FrameworkImportHook())
    _run_shadowed_sitecustomize()
