"""`sitecustomize` finds finitewatch from its own path, and a wrong folder raises no error."""

import runpy
from pathlib import Path

import finitewatch
from finitewatch.agent.launch.environment import job_environment


def test_the_sitecustomize_on_a_job_s_path_finds_the_launcher_s_finitewatch():
    folder = job_environment({}, {})["PYTHONPATH"]
    finder = runpy.run_path(str(Path(folder, "sitecustomize.py")))["_LauncherPackageFinder"]()
    assert finder.find_spec("finitewatch").origin == finitewatch.__file__
