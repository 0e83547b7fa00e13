"""Irregular loops and servers that know nothing of finitewatch, against their known faults."""

import json
from pathlib import Path

import pytest

from finitewatch.cli.render.explanation import explanation

FOLDER = Path(__file__).parents[3] / "shared" / "jobs" / "loops"
TRUTH = FOLDER / "truth.json"
SCRIPTS = json.loads(TRUTH.read_text())["scripts"] if TRUTH.exists() else {"missing": None}
# What `explain` must say, and what it must not.
ADVICE = {
    "checkpoint_missing_weight.py": ("Every checkpoint", "0/0"),
    "init_nan_rare_row.py": ("Every checkpoint", "Resume from"),
    "clip_norm_overflow.py": ("clipping", "eps."),
    "ema_half_validation.py": ("float16 overflow", "0/0"),
    "ema_weight_overflow.py": ("moving average", "cannot recover"),
    "gan_n_critic.py": ("after 24 optimizer steps", "counted from 0"),
    "kv_cache_stale_slot.py": ("unwritten slots", "Look at the data"),
    "serving_bad_request.py": ("at call 12", "--deep-steps"),
}


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("name", SCRIPTS)
def test_each_script_gets_its_verdict(daemon, forks, name):
    truth = SCRIPTS[name]
    result = forks.run(FOLDER / name, FINITEWATCH_ENDPOINT=daemon.endpoint, FINITEWATCH_JOB_ID=name)
    assert (result.returncode, "finitewatch" in result.stderr) == (0, False), result.stderr
    report = daemon.report(name)
    if truth["healthy"]:
        assert report["incidents"] == []
        return
    [incident] = report["incidents"]
    keys = [key for key in ("step", "rank", "phase", "module", "parameter") if key in truth]
    assert {key: incident["origin"][key] for key in keys} == {key: truth[key] for key in keys}
    assert incident["origin"]["certain"]
    if "action" in truth:
        assert incident["severity"] == {"page": "critical", "warn": "warning"}[truth["action"]]
    if "parameter" in truth:
        assert incident["first_damage"]["tensor"] == truth["parameter"]
    if name in ADVICE:
        text = " ".join(explanation(report).split())
        assert [phrase in text for phrase in ADVICE[name]] == [True, False], text
