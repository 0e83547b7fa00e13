import uuid

import pytest

from tests.rig.job_cases import JOBS


@pytest.fixture
def watch(forks, daemon):
    """Runs a job watched and plain, and checks that both print the same."""

    def run(*arguments, script="loops.py", **environ):
        job_id = uuid.uuid4().hex
        environ |= {"FINITEWATCH_ENDPOINT": daemon.endpoint, "FINITEWATCH_JOB_ID": job_id}
        result = forks.run(JOBS / script, *arguments, **environ)
        its_own = {
            key: value
            for key, value in environ.items()
            if key in ("THEN_FAIL", "JOB_BACKEND", "JOB_DEVICE", "SIMULATED_GRAPHS")
        }
        plain = forks.plain(JOBS / script, *arguments, **its_own)
        assert result.returncode == plain.returncode, result.stderr
        assert sorted(result.stdout.split("\n")) == sorted(plain.stdout.split("\n"))
        assert plain.stdout, plain.stderr
        report = daemon.report(job_id)
        assert arguments == ("watcher_breaks",) or "is off" not in result.stderr, result.stderr
        return report, result

    return run
