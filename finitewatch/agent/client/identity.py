"""Reads this process's job, rank and GPU from its launcher's environment and from PyTorch."""

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finitewatch.protocol.fields import FieldError
from finitewatch.protocol.source import Ceilings

_REQUEUE_STRIDE = 1000


def launcher_fields(environ: Mapping[str, str], hostname: str, pid: int) -> dict[str, Any]:
    def first(*names: str) -> str | None:
        return next((environ[name] for name in names if environ.get(name)), None)

    def integer(*names: str) -> int | None:
        texts = (environ.get(name, "") for name in names)
        return next((int(text) for text in texts if re.fullmatch("[0-9]{1,9}", text)), None)

    run_id = first("TORCHELASTIC_RUN_ID")
    pod_job = _pod_job(environ, hostname)
    in_kubernetes = "KUBERNETES_SERVICE_HOST" in environ
    return {
        "job_id": first("FINITEWATCH_JOB_ID", "SLURM_JOB_ID")
        or (first("JOB_NAME") if in_kubernetes else None)
        or (pod_job if in_kubernetes else None)
        or (None if run_id == "none" else run_id)
        or f"{hostname}-{pid}",
        # Slurm's requeues and torchrun's restarts both keep the job id, so the attempt counts both:
        # restart 3 of requeue 2 is attempt 2003.
        "attempt": (integer("SLURM_RESTART_COUNT") or 0) * _REQUEUE_STRIDE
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


def gpu_fields() -> dict[str, str]:
    """The current GPU, if the job has initialised CUDA in PyTorch. Never initialises CUDA."""
    torch: Any = sys.modules.get("torch")
    try:
        if torch is None or not torch.cuda.is_initialized():
            return {}
        device = torch.cuda.get_device_properties(torch.cuda.current_device())
        prefix = "" if torch.version.hip else "GPU-"
        return {"gpu_model": device.name, "gpu_uuid": f"{prefix}{device.uuid}"}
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
