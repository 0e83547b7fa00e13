"""The environment in which a job's processes attach themselves."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

_SITE = Path(__file__).parent / "site"
_TASK_COUNTS = ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE", "PET_NNODES")
_LAUNCHERS = ("srun", "mpirun", "mpiexec")


def job_environment(
    environ: Mapping[str, str], variables: Mapping[str, str | None]
) -> dict[str, str]:
    """Adds `variables`, which `Options` and the client read. A value of None is not set."""
    specs = filter(None, map(find_spec, ("zmq", "pyarrow", "numpy")))
    libraries = dict.fromkeys(str(Path(spec.origin or "").parent.parent) for spec in specs)
    return {
        **environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_SITE), environ.get("PYTHONPATH")))),
        "FINITEWATCH_LIBRARIES": os.pathsep.join((sys.implementation.cache_tag, *libraries)),
        **{name: value for name, value in variables.items() if value is not None},
    }


def spans_machines(environ: Mapping[str, str], command: list[str]) -> bool:
    """Whether the job may have tasks that are not this launcher's children on this machine."""
    counts = [environ.get(name, "1") for name in _TASK_COUNTS]
    for flag, value in zip(command, [*command[1:], ""], strict=True):
        name, _, attached = flag.partition("=")
        if name == "--nnodes":
            counts.append(attached or value)
    return Path(command[0]).name in _LAUNCHERS or any(n not in ("", "1", "1:1") for n in counts)
