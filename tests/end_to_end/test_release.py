"""A released client, config file and command line keep working."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import typer.main

from finitewatch.cli.app import make_app
from finitewatch.daemon.config_file import load_config

RELEASES = sorted((Path(__file__).parents[1] / "fixtures" / "release").glob("*.zip"))
JOB = """
import numpy as np, finitewatch

assert ".zip" in finitewatch.__file__
with finitewatch.Client(job_id="released", node="n1", rank=2) as client:
    client.send({"kernel": ["gemm", "norm"], "duration_ns": 1000, "flops": [1e6, np.nan]})
    with client.kernel("copy", dram_bytes=4096):
        pass
    for step in range(12):
        client.observe("logits", np.array([1.0, np.nan]), step=step)
    assert client.flush(30)
    client.send({"kernel": ["gemm"], "flops_source": ["guessed"]})
    assert not client.flush(30)
    print(client.stats.acknowledged, client.stats.refusals[0].reason)
"""

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)


def test_a_released_client_is_answered_and_counted(daemon, release, tmp_path):
    environ = os.environ | {"PYTHONPATH": str(release), "FINITEWATCH_ENDPOINT": daemon.endpoint}
    command = [sys.executable, "-c", JOB]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environ, text=True)
    assert printed == "15 bad_column\n"
    job = daemon.jobs()["released"]
    assert (job["records"], job["refused_records"], job["state"]) == (3, 1, "ended")
    [incident] = daemon.report("released")["incidents"]
    assert (incident["severity"], incident["origin"]["rank"]) == ("critical", 2)


def test_a_released_config_file_gives_the_defaults_that_it_lists(release, tmp_path):
    path = Path(zipfile.ZipFile(release).extract("services/finitewatch/config.yaml", tmp_path))
    flags = {"data_dir": tmp_path}
    assert load_config(path, flags) == load_config(None, flags)


def test_every_released_command_has_its_options(release):
    commands = typer.main.get_command(make_app()).commands
    released = json.loads(release.with_name(f"{release.stem}_options.json").read_text())
    for name, options in released.items():
        known = {o for each in commands[name].params for o in (*each.opts, *each.secondary_opts)}
        assert known >= set(options), name
