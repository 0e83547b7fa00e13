"""Adds the manual and the kernel stream's C library to the package.

If the library cannot be compiled, the install goes on without it.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = Path("finitewatch/agent/kernels/stream")
LIBRARY, WHY_NOT_BUILT = FOLDER / "libfinitewatch_stream.so", FOLDER / "not_built.txt"
# NVIDIA's headers. The library links to nothing of NVIDIA's, and works with CUDA 12 too.
HEADERS = [f"nvidia-cuda-{name}>=13.5,<13.6" for name in ("cupti", "runtime", "crt")]
FLAGS = ["-std=gnu11", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-Wl,-z,nodelete"]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def why_not_buildable() -> str | None:
    if platform.libc_ver()[0] != "glibc" or platform.machine() not in ("x86_64", "aarch64"):
        return "it was built on a system that CUDA does not support"
    if not shutil.which(compiler()[0]):
        return f"there was no C compiler `{compiler()[0]}` when it was built"
    return None


def build(root: Path) -> str | None:
    """Returns why there is no library, if there is none."""
    if cause := why_not_buildable():
        return cause
    folders = (Path(entry, "nvidia/cu13/include") for entry in sys.path)
    if not (headers := next((f for f in folders if (f / "cupti.h").exists()), None)):
        return f"it was built without NVIDIA's headers ({' '.join(HEADERS)})"
    sources = sorted((root / FOLDER / "native").glob("*.c"))
    files = ["-isystem", headers, *sources, "-o", root / LIBRARY, "-pthread", "-ldl"]
    done = subprocess.run([*compiler(), *FLAGS, *files], capture_output=True, text=True)
    errors = [line for line in done.stderr.splitlines() if "error" in line]
    return f"the C compiler failed: {''.join(errors[:1]):.300}" if done.returncode else None


class StreamLibraryHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if why_not_buildable() else HEADERS

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        for path in (LIBRARY, WHY_NOT_BUILT):
            (root / path).unlink(missing_ok=True)
        if cause := build(root):
            (root / WHY_NOT_BUILT).write_text(cause)
            self.app.display_warning(f"finitewatch will have no kernel stream, because {cause}")
        else:
            system = sysconfig.get_platform().replace("-", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{system}"}
        if version != "editable":  # the daemon serves the manual
            build_data["force_include"][str(root / "docs")] = "finitewatch/manual"
        build_data["artifacts"].append(str(WHY_NOT_BUILT if cause else LIBRARY))
