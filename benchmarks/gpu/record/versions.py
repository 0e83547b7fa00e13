"""Record the hardware and software behind the other recordings."""

import argparse
import json
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

PACKAGES = {"cupti-python", "nvidia-cuda-cupti", "nvidia-ml-py", "nvidia-cublas"}
GPU_FIELDS = ("name", "driver_version", "memory.total", "clocks.max.sm", "power.limit")


def last_line(*command: str) -> str:
    return subprocess.check_output(command, text=True).splitlines()[-1]


def record(out: Path) -> None:
    gpu = last_line("nvidia-smi", "--id=0", "--format=csv", f"--query-gpu={','.join(GPU_FIELDS)}")
    versions = {
        "gpu": dict(zip(GPU_FIELDS, gpu.split(", "), strict=True)),
        "multiprocessors": torch.cuda.get_device_properties(0).multi_processor_count,
        "cpu_cores": os.cpu_count(),
        "root": os.geteuid() == 0,
        "ncu": last_line("ncu", "--version"),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        **{d.name: d.version for d in metadata.distributions() if d.name in PACKAGES},
    }
    (out / "versions.json").write_text(json.dumps(versions, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    record(parser.parse_args().out)
