import json
import os
import pty
import signal
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from finitewatch.agent.launch.environment import spans_machines
from tests.rig.daemon_process import finitewatch
from tests.rig.job_cases import JOBS
from tests.rig.marks import thorough

EXAMPLE = Path(__file__).parents[3] / "examples" / "overflow.py"
RUN = [sys.executable, "-m", "finitewatch", "run"]


@pytest.fixture
def nowhere():
    """An address of ours at which nothing answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{held.getsockname()[1]}"


def with_default(endpoint, *arguments, **options):
    code = (
        f"import finitewatch.protocol.limits as l; l.DEFAULT_ENDPOINT = {endpoint!r}; "
        "from finitewatch.cli.app import main; main()"
    )
    command = [sys.executable, "-c", code, "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_with_no_daemon_it_has_its_own_and_prints_the_findings(nowhere, tmp_path):
    environ = os.environ | {"TMPDIR": str(tmp_path)}
    result = with_default(nowhere, "--deep", "--", sys.executable, EXAMPLE, env=environ)
    assert result.returncode == 0
    assert result.stdout.count("\n") == 10
    for words in ("one of its own", "CRITICAL", "gates.0 (Gate)", "aten.exp at", "overflow.py:"):
        assert words in result.stderr
    assert "several tasks" not in result.stderr
    assert not list(tmp_path.glob("finitewatch*"))


def test_a_daemon_of_its_own_comes_with_a_warning_among_many_tasks(nowhere):
    result = with_default(nowhere, "true", env=os.environ | {"SLURM_NTASKS": "8"})
    assert "several tasks" in result.stderr
    assert "saw no PyTorch or JAX model" in result.stderr


def test_the_default_daemon_is_used_if_it_answers(daemon):
    assert f"the daemon at {daemon.endpoint}" in with_default(daemon.endpoint, "true").stderr


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("srun python t.py", True),
        ("torchrun --nnodes=2 t.py", True),
        ("torchrun --nnodes 1:4 t.py", True),
        ("torchrun --nnodes 1 --nproc-per-node 8 t.py", False),
    ],
)
def test_launchers_of_many_machines_are_recognised(command, expected):
    assert spans_machines({}, command.split()) is expected


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["sh", "-c", "exit 42"], 42),
        (["sh", "-c", "kill -9 $$"], -9),
        thorough(["sh", "-c", "kill -PIPE $$"], -signal.SIGPIPE),
        (["no-such-program"], 127),
        thorough(["/dev/null"], 126),
    ],
)
def test_it_exits_as_the_job_does_even_with_the_daemon_down(nowhere, command, code):
    result = finitewatch("run", "--to", nowhere, *command)
    assert (result.returncode, result.stdout) == (code, "")
    assert "no daemon answers yet" in result.stderr


@pytest.mark.parametrize(
    "options", [["--deep-steps", "9-3"], ["--to", "nonsense"], ["--job-id", ""]]
)
def test_bad_options_stop_it_before_the_job_starts(nowhere, options):
    result = finitewatch("run", "--to", nowhere, *options, "--", "echo", "started")
    assert (result.returncode, result.stdout) == (2, "")


COUNTS_SIGNALS = """
import signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(seen))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_is_passed_on(daemon, number):
    command = [
        *RUN,
        "--to",
        daemon.endpoint,
        sys.executable,
        "-c",
        COUNTS_SIGNALS,
        str(int(number)),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(number)
    assert job.returncode == 11


def test_ctrl_c_reaches_the_job_once(daemon):
    ours, its = pty.openpty()
    adopt = "import os, sys; os.login_tty(0); os.dup2(out, 1); os.execv(sys.argv[1], sys.argv[1:])"
    adopt = f"import os; out = os.dup(1); {adopt}"
    command = [*RUN, "--to", daemon.endpoint, sys.executable, "-c", COUNTS_SIGNALS, "2"]
    options = {"stdin": its, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", adopt, *command], **options) as job:
        job.stdout.readline()
        os.write(ours, b"\x03")
    os.close(ours), os.close(its)
    assert job.returncode == 11


def test_the_job_keeps_its_own_sitecustomize_and_path_and_loads_nothing_of_ours(daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    code = "import sys, sitecustomize as s; print(s.MARK, sys.path, 'finitewatch' in sys.modules)"
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    plain = subprocess.check_output([sys.executable, "-c", code], text=True, **options)
    result = finitewatch("run", "--to", daemon.endpoint, sys.executable, "-c", code, **options)
    assert result.stdout == plain
    assert plain.startswith("mine")


def test_a_job_in_an_environment_without_finitewatch_is_watched(daemon, tmp_path):
    venv.create(tmp_path)
    [libraries] = tmp_path.glob("lib/*/site-packages")
    for each in Path(torch.__file__).parent.parent.iterdir():
        if not any(name in each.name for name in ("finitewatch", "zmq", "pyarrow", "pandas")):
            (libraries / each.name).symlink_to(each)
    python = tmp_path / "bin" / "python"
    result = finitewatch("run", "--to", daemon.endpoint, "--job-id", "lent", python, EXAMPLE)
    assert daemon.report("lent")["incidents"][0]["origin"]["module"] == "gates.0", result.stderr


def test_under_torchrun_a_rank_that_exits_on_its_nan_pages(daemon, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", port]
    job = [*launcher, JOBS / "ranks.py", "under_torchrun"]
    result = finitewatch("run", "--to", daemon.endpoint, "--job-id", "a/b c", "--", *job)
    assert result.returncode == 1
    [incident] = daemon.report("a/b c")["incidents"]
    origin = incident["origin"]
    assert incident["evidence"] == ["job_died"]
    assert (origin["rank"], origin["step"], origin["phase"]) == (1, 2, "input")
    words = finitewatch("explain", "a/b c", "--url", daemon.url).stdout
    assert "Look at the data that rank 1 loaded for step 2." in words
    jobs = json.loads(finitewatch("status", "--url", daemon.url, "--format", "json").stdout)["jobs"]
    assert jobs[0]["severity"] == "critical"
    assert [job["severity"] for job in jobs] == sorted(
        (job["severity"] for job in jobs), key=lambda s: s is None
    )


def test_it_goes_on_after_it_was_stopped_as_by_ctrl_z(daemon):
    job = "sleep .1; kill -STOP $PPID; sleep .3; kill -CONT $PPID; sleep .1; exit 7"
    assert finitewatch("run", "--to", daemon.endpoint, "--", "sh", "-c", job).returncode == 7
