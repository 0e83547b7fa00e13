"""`frames` finds the agent's folder from its own path, and a wrong folder raises no error."""

from pathlib import Path

import torch

from finitewatch import agent
from finitewatch.agent.pytorch.frames import is_of_job


def test_no_file_of_the_agent_or_of_pytorch_counts_as_the_job_s_code():
    files = [*Path(agent.__file__).parent.rglob("*.py"), torch.__file__]
    assert [file for file in files if is_of_job(str(file))] == []


def test_a_script_beside_the_package_counts_as_the_job_s_code():
    assert is_of_job(str(Path(agent.__file__).parents[2] / "train.py"))
