"""Runs training scripts in forks of one process, which spares each the import of its framework."""

import atexit
import gc
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

_COMPILER_MODULES = (
    *("networkx", "functorch.compile", "torch._dynamo.debug_utils", "torch._dynamo.testing"),
    *("torch._inductor.compile_fx", "torch._inductor.pattern_matcher", "torch.export._trace"),
    *(
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
    ),
)
_job = SimpleNamespace(has_returned=False)


class ForkServer:
    def __init__(self, framework="torch", **environ):
        self._plain = {}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, __file__, framework]
        self._process = subprocess.Popen(command, **pipes, text=True, env=os.environ | environ)

    def run(self, script, *arguments, watched=True, **environ):
        with tempfile.TemporaryDirectory() as folder:
            argv = [str(script), *map(str, arguments)]
            print(
                json.dumps([argv, watched, environ, folder]), file=self._process.stdin, flush=True
            )
            code = int(self._process.stdout.readline())
            out, err = (Path(folder, name).read_text() for name in "12")
        return SimpleNamespace(returncode=code, stdout=out, stderr=err)

    def plain(self, script, *arguments, **environ):
        key = script, arguments, *environ.items()
        if key not in self._plain:
            self._plain[key] = self.run(script, *arguments, watched=False, **environ)
        return self._plain[key]

    def close(self):
        self._process.kill()
        self._process.communicate()


def _import_jax():
    for name in ("pandas", "flax.linen", "flax.nnx", "optax", "finitewatch.agent.jax.install"):
        importlib.import_module(name)


def _import_torch():
    """What a job would import on first use, which takes longer than most jobs run."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a fork cannot use CUDA once it has started
    for name in ("pandas", "torch._dynamo", "finitewatch.agent.pytorch.watcher"):
        importlib.import_module(name)
    if os.environ.get("JOB_DEVICE") != "cuda":
        for name in _COMPILER_MODULES:
            importlib.import_module(name)
        sys.modules["torch._dynamo.trace_rules"].get_torch_obj_rule_map()


def _exit_at_once():
    """The last of a job's exit handlers. To free PyTorch's modules would take most of a second."""
    if _job.has_returned:
        sys.stdout.flush(), sys.stderr.flush()
        os._exit(0)


def _serve(framework):
    atexit.register(_exit_at_once)
    {"torch": _import_torch, "jax": _import_jax}[framework]()
    sys.path.append(str(Path(__file__).parents[2]))
    gc.freeze()  # or each fork copies the whole heap, and walks it at exit
    gc.set_threshold(100_000)
    for line in sys.stdin:
        argv, watched, environ, folder = json.loads(line)
        if pid := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
            continue
        for descriptor in (1, 2):
            os.dup2(os.open(f"{folder}/{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
        os.environ.update(environ)
        sys.argv, sys.path[0] = argv, str(Path(argv[0]).parent)
        if "LATE_READINGS" in environ:
            importlib.import_module("tests.rig.late_readings").install()
        if "SIMULATED_GRAPHS" in environ:
            importlib.import_module("tests.rig.simulated_graphs").install()
        if watched:
            from finitewatch.agent.api import attach, attach_jax

            {"torch": attach, "jax": attach_jax}[framework]()
        runpy.run_path(argv[0], run_name="__main__")
        _job.has_returned = True
        return


if __name__ == "__main__":
    _serve(sys.argv[1])
