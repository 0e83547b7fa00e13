"""The environment in which a job's processes attach themselves."""

import json
import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from finitewatch.agent.client.identity import JOB_SCOPE, job_scope

_SITE = Path(__file__).parent / "site"
_TASK_COUNTS = ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE")
_ONE = ("", "1", "1:1")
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


def scoped_to_job(environ: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Marks `variables` so that a Slurm job that this one submits does not use them."""
    if not (slurm_job := environ.get("SLURM_JOB_ID")):
        return {}
    return {JOB_SCOPE: json.dumps({**job_scope(environ), **variables, "SLURM_JOB_ID": slurm_job})}


def spans_machines(environ: Mapping[str, str], command: list[str]) -> bool:
    """Whether the job may have tasks that are not this launcher's children on this machine."""
    counts = [environ.get(name, "1") for name in _TASK_COUNTS]
    counts.append(_launcher_options(environ, command).get("nnodes", "1"))
    return Path(command[0]).name in _LAUNCHERS or any(n not in _ONE for n in counts)


def rendezvous_id(environ: Mapping[str, str], command: list[str]) -> str | None:
    """A name on which all nodes of a torchrun command agree, or None if it has one node."""
    given = _launcher_options(environ, command)
    if given.get("nnodes", "1") in _ONE:
        return None
    if given.get("rdzv_id", "none") != "none":
        return given["rdzv_id"]
    master = f"{given.get('master_addr', '127.0.0.1')}:{given.get('master_port', '29500')}"
    return "-".join((given.get("rdzv_endpoint") or master).rsplit(":", 1))


def _launcher_options(environ: Mapping[str, str], command: list[str]) -> dict[str, str]:
    """torchrun takes `--rdzv-id 7`, `--rdzv_id=7` or PET_RDZV_ID=7. The first flag is its own."""
    given = {name[4:].lower(): value for name, value in environ.items() if name.startswith("PET_")}
    for flag, following in reversed(list(zip(command, [*command[1:], ""], strict=True))):
        name, _, attached = flag.partition("=")
        if name.startswith("--"):
            given[name[2:].replace("-", "_")] = attached or following
    return given
