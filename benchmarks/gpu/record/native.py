"""Build and run the recorders' C++ and CUDA programs, which report in JSON lines (report.h)."""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
LIBCUPTI = "libcupti.so.13"
NVCC = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
RUN_LIMIT_S = 15

Report = defaultdict[str, list[Any]]


def find_cupti() -> tuple[Path, Path]:
    """Return CUPTI's header and library folders. The wheel goes first: it is what PyTorch loads."""
    roots = [Path(entry, "nvidia", name) for entry in sys.path for name in ("cu13", "cuda_cupti")]
    for toolkit in (Path(NVCC).resolve().parent.parent, Path("/usr/local/cuda")):
        roots += [toolkit, toolkit / "extras" / "CUPTI"]
    for root in roots:
        for libraries in (root / "lib", root / "lib64"):
            if (root / "include" / "cupti_pmsampling.h").exists() and (
                libraries / LIBCUPTI
            ).exists():
                return root / "include", libraries
    raise SystemExit(f"found no {LIBCUPTI} with headers: install nvidia-cuda-cupti 13")


def build(source: str, folder: Path, *flags: str, cupti: bool = True) -> Path:
    target = folder / Path(source).stem
    command = [NVCC, "-std=c++17", "-arch=sm_90", *flags, "-o", target, HERE / source, "-ldl"]
    if cupti:
        headers, libraries = find_cupti()
        # The wheels' folder holds CUDA runtime headers too. -isystem keeps nvcc's own ahead.
        command += ["-isystem", headers, f"-L{libraries}", f"-l:{LIBCUPTI}"]
    subprocess.run(command, check=True)
    return target


def run(program: Path, *arguments: str, **variables: str) -> tuple[int | str, Report]:
    """Return the exit status and the lines by topic, also of a program that crashes or hangs."""
    # CUPTI opens libnvperf_host.so by name, so a run path on the program is not enough.
    search = filter(None, (str(find_cupti()[1]), os.environ.get("LD_LIBRARY_PATH")))
    environment = {**os.environ, **variables, "LD_LIBRARY_PATH": ":".join(search)}
    status: int | str
    try:
        done = subprocess.run(
            [program, *arguments], env=environment, stdout=subprocess.PIPE, timeout=RUN_LIMIT_S
        )
        status, output = done.returncode, done.stdout
    except subprocess.TimeoutExpired as error:
        status, output = "timeout", error.stdout or b""
    report: Report = defaultdict(list)
    for line in output.decode(errors="replace").splitlines():
        try:
            topic, value = json.loads(line)
        except (ValueError, TypeError):
            topic, value = "unparsed", line[:200]
        report[topic].append(value)
    return status, report


def layout(value: Any, indent: str = "") -> str:
    """Return JSON with one line for each row of a table, to keep the files small and readable."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        rows = (f"{inner}{json.dumps(key)}: {layout(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(inner + json.dumps(row) for row in value) + f"\n{indent}]"
    return json.dumps(value)
