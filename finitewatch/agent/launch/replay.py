"""Runs a job's command until the replayed step is done, and then ends the job."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from finitewatch.agent import options
from finitewatch.agent.capture.plan import Outcome, Plan
from finitewatch.agent.launch.environment import job_environment

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10.0


def run_replay(command: Sequence[str], plan: Plan, expect: Sequence[str]) -> Outcome | int:
    """Returns the outcome, or the command's exit code if it ends before the replayed step."""
    with tempfile.TemporaryDirectory(prefix="finitewatch-replay-") as folder:
        plan.write(path := Path(folder, "plan.json"))
        variables = {
            options.REPLAY: str(path),
            options.DEEP: f"{plan.at_step or 0}-",
            options.PROFILE: "0",
            options.EXPECT: "\n".join(expect),
        }
        job = subprocess.Popen(
            command,
            env=job_environment(os.environ, variables),
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,  # stdout is reserved for the verdict
            process_group=0,
        )
        try:
            while Outcome.read(path) is None and job.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(_POLL_SECONDS)
            return Outcome.read(path) or job.wait()
        finally:
            path.unlink()  # tells the ranks that have run the step to exit
            _end(job)


def _end(job: "subprocess.Popen[bytes]") -> None:
    for number, seconds in ((0, 1.0), (signal.SIGTERM, _GRACE_SECONDS), (signal.SIGKILL, None)):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(job.pid, number)
            job.wait(seconds)
