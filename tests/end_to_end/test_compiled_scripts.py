"""Compiled and sharded scripts that know nothing of finitewatch, against their known faults.

They are compiled with `aot_eager`, which is quick. JOB_BACKEND=inductor uses the default compiler.
"""

import json
import os
import re
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"
BACKEND = os.environ.get("JOB_BACKEND", "aot_eager")


def scripts_of(folder):
    truth = SHARED / folder / "truth.json"
    scripts = json.loads(truth.read_text())["scripts"] if truth.exists() else {"missing": None}
    return [pytest.param(folder, name, each, id=name) for name, each in scripts.items()]


def compiled(source, folder):
    if folder == "training":
        source, count = re.subn(
            r"(?m)^( *)(optimizer = .*)$", r"\1\2; model = torch.compile(model)", source, count=1
        )
        assert count == 1
    source = source.replace(
        "mp.spawn", "functools.partial(mp.start_processes, start_method='fork')"
    )
    backend = f"torch.compile = functools.partial(torch.compile, backend={BACKEND!r})"
    return source.replace("\nimport torch\n", f"\nimport functools, torch; {backend}\n")


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize(
    ("folder", "name", "truth"), [*scripts_of("jobs/compiled"), *scripts_of("training")]
)
def test_each_script_gets_its_verdict(daemon, forks, tmp_path, folder, name, truth):
    (script := tmp_path / name).write_text(compiled((SHARED / folder / name).read_text(), folder))
    result = forks.run(script, FINITEWATCH_ENDPOINT=daemon.endpoint, FINITEWATCH_JOB_ID=name)
    assert result.returncode == 0, result.stderr
    report = daemon.report(name)
    assert report["training"]["blind_spots"] == []
    if truth["healthy"]:
        assert (report["incidents"], report["training"]["step"] > 3) == ([], True)
        return
    [incident] = report["incidents"]
    keys = [key for key in ("step", "rank", "phase", "module") if key in truth]
    assert {key: incident["origin"][key] for key in keys} == {key: truth[key] for key in keys}
    assert incident["origin"]["certain"]
    assert incident["severity"] == {"page": "critical", "warn": "warning"}[truth["action"]]
