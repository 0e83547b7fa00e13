"""Streaming NaN/Inf telemetry and live rooflines for GPU clusters.

The names in `__all__` are the whole Python API. Each is imported on first use, so that
`import finitewatch` costs a job nothing.
"""

from importlib import import_module
from typing import Any

__all__ = ["Client", "census", "nan_to_num", "set_step", "watch"]

_MODULES = {
    "Client": "finitewatch.agent.client.client",
    "census": "finitewatch.agent.census.census",
    "nan_to_num": "finitewatch.agent.census.replace",
    "set_step": "finitewatch.agent.api",
    "watch": "finitewatch.agent.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'finitewatch' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
