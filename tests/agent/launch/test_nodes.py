"""Two torchrun agents on this machine, each under its own `finitewatch run`.

torchrun binds every address, so all of it runs in a network namespace that has only loopback.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig.job_cases import JOBS
from tests.rig.marks import thorough

SCRIPT = """
set -e
hostname localhost
ip link set lo up
finitewatch serve --data-dir data 2>daemon.log &
until grep -qs 'taking records' daemon.log; do sleep 0.05; done
node() {
    finitewatch run -- torchrun --nnodes 2 --max-restarts 1 --local-addr 127.0.0.1 \
        --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400 "$@" >&2
}
node "$@" &
first=$!
node "$@"
wait $first
finitewatch status --format json >status.json
finitewatch explain 127.0.0.1-29400 --format json >explain.json
"""


@pytest.mark.torch
@pytest.mark.parametrize("bad_run", ["second", thorough("first")])
def test_a_job_on_two_nodes_that_restarts_is_one_job_with_one_incident(program, tmp_path, bad_run):
    program("ip")
    spaces = ["--map-root-user", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    job = [JOBS / "ranks.py", "restarted_once", tmp_path, bad_run]
    environ = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # gloo would read the first run's addresses
    }
    command = [program("unshare"), *spaces, "sh", "-c", SCRIPT, "sh", *job]
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, timeout=170)
    assert done.returncode == 0, done.stderr.decode()

    assert {(tmp_path / rank).read_text() for rank in "01"} == {"0", "1"}
    assert len(json.loads((tmp_path / "status.json").read_text())["jobs"]) == 1
    report = json.loads((tmp_path / "explain.json").read_text())
    assert (report["state"], report["training"]["ranks"]) == ("ended", 2)
    [incident] = report["incidents"]
    origin = [incident["origin"][key] for key in ("rank", "step", "phase", "certain")]
    assert origin == [1, 3, "input", True]
    assert (incident["attempt"], incident["affected_ranks"]) == (int(bad_run == "second"), 2)
