"""Reads this process's job, rank and GPU from its launcher's environment and from PyTorch."""

import contextlib
import getpass
import hashlib
import json
import os
import re
import sys
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from finitewatch.protocol.fields import FieldError
from finitewatch.protocol.limits import MAX_NAME_CHARS
from finitewatch.protocol.source import ATTEMPTS_PER_REQUEUE, Ceilings

# JSON: the id of a Slurm job, and the variables that were set for that job alone.
JOB_SCOPE = "FINITEWATCH_JOB_SCOPE"
# The job id that `finitewatch run` made up, which a launcher inside the job may improve on.
MADE_UP_JOB_ID = "FINITEWATCH_MADE_UP_JOB_ID"
# Every variable that `launcher_fields` reads.
LAUNCHER_VARIABLES = (
    *("FINITEWATCH_JOB_ID", MADE_UP_JOB_ID, "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"),
    *("LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURMD_NODENAME", "SLURM_PROCID"),
    *("KUBERNETES_SERVICE_HOST", "JOB_NAME", "NODE_NAME", "JOB_COMPLETION_INDEX"),
    "OMPI_COMM_WORLD_RANK",
)


def drop_inherited(environ: MutableMapping[str, str]) -> None:
    """Removes the variables of the Slurm job that submitted this one. `sbatch` passes all on."""
    own, theirs = environ.get("SLURM_JOB_ID"), job_scope(environ)
    if own and theirs.get("SLURM_JOB_ID", own) != own:
        del environ[JOB_SCOPE]
        for name, value in theirs.items():
            if environ.get(name) == value:
                del environ[name]


def job_scope(environ: Mapping[str, str]) -> dict[str, str]:
    try:
        return dict(json.loads(environ.get(JOB_SCOPE, "{}")))
    except (TypeError, ValueError):
        return {}


def launcher_fields(environ: Mapping[str, str], hostname: str, pid: int) -> dict[str, Any]:
    def first(*names: str) -> str | None:
        return next((environ[name] for name in names if environ.get(name)), None)

    def integer(*names: str) -> int | None:
        texts = (environ.get(name, "") for name in names)
        return next((int(text) for text in texts if re.fullmatch("[0-9]{1,9}", text)), None)

    run_id = first("TORCHELASTIC_RUN_ID")
    run_id = None if run_id == "none" else run_id
    given_id = first("FINITEWATCH_JOB_ID")
    if (integer("WORLD_SIZE") or 1) > (integer("LOCAL_WORLD_SIZE") or 1):  # on several nodes
        address, port = first("MASTER_ADDR"), first("MASTER_PORT")
        run_id = run_id or (address and port and f"{address}-{port}")
        given_id = None if run_id and given_id == first(MADE_UP_JOB_ID) else given_id
    pod_job = _pod_job(environ, hostname)
    in_kubernetes = "KUBERNETES_SERVICE_HOST" in environ
    return {
        "job_id": given_id
        or first("SLURM_JOB_ID")
        or (first("JOB_NAME") if in_kubernetes else None)
        or (pod_job if in_kubernetes else None)
        or run_id
        or f"{hostname}-{pid}",
        "attempt": (integer("SLURM_RESTART_COUNT") or 0) * ATTEMPTS_PER_REQUEUE
        + (integer("TORCHELASTIC_RESTART_COUNT") or 0),
        "node": first("SLURMD_NODENAME", "NODE_NAME") or hostname,
        "rank": integer("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX"),
    }


def _pod_job(environ: Mapping[str, str], hostname: str) -> str | None:
    """The pods of an indexed Job, or of Kubeflow's operators, are named after their job."""
    if index := environ.get("JOB_COMPLETION_INDEX"):
        match = re.fullmatch(rf"(.+)-{re.escape(index)}", hostname)
    else:
        match = re.fullmatch(r"(.+)-(?:master|worker|launcher)-\d+", hostname)
    return match[1] if match else None


def owner_fields(environ: Mapping[str, str], script: str | None) -> dict[str, str]:
    """The job's name and its user, as far as they are known."""
    name = environ.get("FINITEWATCH_JOB_NAME") or environ.get("SLURM_JOB_NAME")
    user = environ.get("FINITEWATCH_USER") or environ.get("SLURM_JOB_USER")
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        user = user or getpass.getuser()
    fields = {"job_name": name or Path(script or "").name, "user": user}
    return {key: sendable(text) for key, text in fields.items() if text}


def sendable(name: str) -> str:
    """Keeps the end of a long name, which for a path says the most."""
    return name.encode(errors="replace").decode()[-MAX_NAME_CHARS:]


def program() -> str:
    """A hash of the user and the script, by which the daemon knows a job's reruns."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "-"
    return hashlib.sha256(ascii((os.getuid(), script)).encode()).hexdigest()[:12]


def gpu_fields(index: int | None = None) -> dict[str, Any]:
    """A GPU, by default the current one, if the job has initialised CUDA. Never initialises it."""
    torch: Any = sys.modules.get("torch")
    try:
        if torch is None or not torch.cuda.is_initialized():
            return {}
        device = torch.cuda.get_device_properties(index)
        if not torch.version.hip:
            return {"gpu_model": device.name, "gpu_uuid": f"GPU-{device.uuid}"}
        # A partition of an AMD GPU has the whole GPU's name, and must not get its roof.
        variables = {"cu_per_gpu": device.multi_processor_count}
        return {"gpu_model": device.name, "gpu_uuid": str(device.uuid), "variables": variables}
    except (AttributeError, RuntimeError):
        return {}


def read_ceilings(path: Path) -> Ceilings:
    """Reads a file that `finitewatch ceilings -o` wrote."""
    try:
        return Ceilings.from_fields(json.loads(path.read_bytes()))
    except OSError as error:
        raise FieldError(f"{path}: cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise FieldError(f"{path}:{error.lineno}: not JSON: {error.msg}") from None
    except ValueError as error:
        raise FieldError(f"{path}: {error}") from None
