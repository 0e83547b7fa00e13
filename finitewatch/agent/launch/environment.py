"""The environment in which a job's processes attach themselves."""

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from finitewatch.agent.options import DEEP, EXPECT, PROFILE

_SITE = Path(__file__).parent / "site"
_TASK_COUNTS = ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE", "PET_NNODES")
_LAUNCHERS = ("srun", "mpirun", "mpiexec")


def job_environment(
    environ: Mapping[str, str],
    endpoint: str,
    job_id: str,
    deep: str | None,
    profile: bool,
    expect: Sequence[str],
) -> dict[str, str]:
    specs = filter(None, map(find_spec, ("zmq", "pyarrow", "numpy")))
    libraries = dict.fromkeys(str(Path(spec.origin or "").parent.parent) for spec in specs)
    return {
        **environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_SITE), environ.get("PYTHONPATH")))),
        "FINITEWATCH_LIBRARIES": os.pathsep.join((sys.implementation.cache_tag, *libraries)),
        "FINITEWATCH_ENDPOINT": endpoint,
        "FINITEWATCH_JOB_ID": job_id,
        **({DEEP: deep} if deep else {}),
        **({} if profile else {PROFILE: "0"}),
        **({EXPECT: "\n".join(expect)} if expect else {}),
    }


def spans_machines(environ: Mapping[str, str], command: list[str]) -> bool:
    """Whether the job may have tasks that are not this launcher's children on this machine."""
    counts = [environ.get(name, "1") for name in _TASK_COUNTS]
    for flag, value in zip(command, [*command[1:], ""], strict=True):
        name, _, attached = flag.partition("=")
        if name == "--nnodes":
            counts.append(attached or value)
    return Path(command[0]).name in _LAUNCHERS or any(n not in ("", "1", "1:1") for n in counts)
