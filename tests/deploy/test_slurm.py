import json
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.rig.slurm import Slurm
from tests.rig.waiting import eventually

RECIPE = Path(__file__).parents[2] / "deploy" / "slurm" / "watched.sbatch"

TRAINING = """
import os, torch

model = torch.nn.Linear(4, 1)
for step in range(8):
    is_bad = (os.environ["SLURM_PROCID"], step) == ("1", 5)
    model(torch.full([4], torch.nan if is_bad else 1.0)).backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad
    model.zero_grad()
print("job", os.environ["SLURM_JOB_ID"])
"""

# Each task of the recipe's own daemon sends this, with the keys that the recipe gave it.
BURST = """
import os, sys, time, finitewatch

rank = int(os.environ["SLURM_PROCID"])
with finitewatch.Client() as client:
    client.send({"kernel": "gemm", "hits": [1.0] * 500 + [float("nan")] * 500 * rank})
    assert client.flush(30)
print("sent", flush=True)
time.sleep(float(sys.argv[1]))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def slurm(program):
    with closing(Slurm(program)) as started:
        started.wait_until_idle()
        yield started


def submit(slurm, *command, **environ):
    done = slurm.run("sbatch", "--parsable", "-n2", RECIPE, *command, **environ)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def output(slurm, job_id):
    path = slurm.folder / f"slurm-{job_id}.out"
    return path.read_text() if path.exists() else ""


def finish(slurm, job_id):
    eventually(lambda: not slurm.run("squeue", "-h", "-j", job_id).stdout, 120)
    return slurm.run("scontrol", "show", "job", job_id).stdout


def ask(slurm, *arguments):
    done = slurm.run("finitewatch", *arguments, "--format", "json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@pytest.mark.torch
def test_srun_shows_up_under_slurms_job_id_with_both_ranks(slurm):
    done = slurm.run("srun", "-n2", "finitewatch", "run", "--", sys.executable, "-c", TRAINING)

    assert done.returncode == 0, done.stderr
    (job_id,) = set(done.stdout.split()) - {"job"}
    report = ask(slurm, "explain", job_id)
    assert report["training"]["ranks"] == 2
    origin = report["incidents"][0]["origin"]
    assert [origin[key] for key in ("node", "rank", "step", "phase")] == ["node7", 1, 5, "input"]


def test_the_recipe_brings_its_own_daemon_and_leaves_findings_and_the_exit_code(slurm):
    job_id = submit(slurm, sys.executable, "-c", BURST, "0")

    assert "ExitCode=7:0" in finish(slurm, job_id), output(slurm, job_id)
    folder = slurm.folder / f"finitewatch-{job_id}"
    assert {path.name for path in folder.iterdir()} == {"daemon.log", "data", "findings.txt"}
    assert folder.stat().st_mode & 0o077 == 0
    findings = (folder / "findings.txt").read_text()
    assert "hits" in findings
    assert findings in output(slurm, job_id)


def test_a_cancelled_job_keeps_the_history_of_both_ranks_and_no_keys(slurm):
    job_id = submit(slurm, sys.executable, "-c", BURST, "600")
    eventually(lambda: output(slurm, job_id).count("sent") == 2, 120)

    slurm.run("scancel", job_id)

    finish(slurm, job_id)
    folder = slurm.folder / f"finitewatch-{job_id}"
    assert not list(folder.glob("keys*"))
    sql = "SELECT job_id, rank, count(*) AS n FROM records GROUP BY ALL ORDER BY rank"
    assert ask(slurm, "query", sql, "--data-dir", folder / "data")["rows"] == [
        {"job_id": job_id, "rank": 0, "n": 500},
        {"job_id": job_id, "rank": 1, "n": 1000},
    ]


def test_the_recipe_reports_to_the_clusters_daemon_if_one_is_named(slurm):
    endpoint = "tcp://127.0.0.1:19410"
    job_id = submit(slurm, sys.executable, "-c", BURST, "0", FINITEWATCH_ENDPOINT=endpoint)

    assert "ExitCode=7:0" in finish(slurm, job_id), output(slurm, job_id)
    assert ask(slurm, "explain", job_id)["incidents"]
    assert not (slurm.folder / f"finitewatch-{job_id}").exists()


def test_a_successor_gets_its_own_job_id_and_daemon(slurm):
    submit_next = f'[ "$SLURM_PROCID" = 1 ] || sbatch --parsable -n2 {RECIPE} "$@" >successor'
    finish(slurm, submit(slurm, "sh", "-c", submit_next, "sh", sys.executable, "-c", BURST, "0"))
    job_id = (slurm.folder / "successor").read_text().strip()

    assert "ExitCode=7:0" in finish(slurm, job_id), output(slurm, job_id)
    findings = (slurm.folder / f"finitewatch-{job_id}" / "findings.txt").read_text()
    assert f"Job {job_id} " in findings
    assert "hits" in findings
