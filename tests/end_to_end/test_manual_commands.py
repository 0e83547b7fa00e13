"""Runs the shell commands of the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from finitewatch.cli.app import make_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOR_OTHER_MACHINES = ("cluster", "deployment")
# These never end, install something, need a GPU, or take a fixed port. Other tests cover the
# finitewatch commands among them.
NOT_RUN = re.compile(
    r"^pip |finitewatch (serve|demo)|--watch|\bncu --|nsys profile|rocprofv3 -"
    r"|torchrun --|explain ddp"
    r"|--job-id solver"
)


def commands_of(page):
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", page.read_text()))
    return [line.partition("  #")[0].strip() for line in blocks.replace("\\\n", "").splitlines()]


@pytest.mark.torch
def test_the_commands_run_as_they_are_written(daemon, captures, program, tmp_path):
    program("curl"), program("openssl")
    (tmp_path / "workloads" / "app").mkdir(parents=True)
    for name, target in {
        "examples": ROOT / "examples",
        "train.py": ROOT / "examples" / "overflow.py",
        "tests": ROOT / "tests",
        "workloads/app/MI200": captures / "amd" / "vcopy_mi200",
        "analysis_configs": captures / "amd" / "panels",
        "services": ROOT / "services",
    }.items():
        (tmp_path / name).symlink_to(target)
    environ = os.environ | {
        "FINITEWATCH_ENDPOINT": daemon.endpoint,
        "FINITEWATCH_URL": daemon.url,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    commands = [
        line for page in PAGES if page.stem not in FOR_OTHER_MACHINES for line in commands_of(page)
    ]
    commands = [line for line in dict.fromkeys(commands) if line and not NOT_RUN.search(line)]
    assert len(commands) > 25
    for line in commands:
        command = line.replace("http://127.0.0.1:19411", daemon.url)
        done = subprocess.run(
            ["bash", "-c", command], cwd=tmp_path, env=environ, capture_output=True, text=True
        )
        assert done.returncode == 0, (line, done.stderr)


def test_every_command_and_option_that_the_manual_names_exists():
    known = typer.main.get_command(make_app()).commands
    for page in PAGES:
        inline = re.findall(
            r"`(finitewatch [^`]+)`", re.sub(r"(?s)```.*?```", "", page.read_text())
        )
        for line in [*commands_of(page), *inline]:
            for name, rest in re.findall(r"(?:^|[ /])finitewatch ([a-z]+)\b(.*?)(?= -- |$)", line):
                if line.startswith(("finitewatch", "srun")) or name in known:
                    options = {o for p in known[name].params for o in (*p.opts, *p.secondary_opts)}
                    assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest)) <= options, (
                        page,
                        line,
                    )
