"""From a job to a webhook, through real Prometheus and Alertmanager."""

import html
import json
import math
import re
import shlex
import subprocess
import sys
from urllib.parse import unquote

import yaml

from finitewatch import Client
from tests.rig.daemon_process import fetch, finitewatch
from tests.rig.monitoring import IN_REAL_TIME, SERVICES
from tests.rig.waiting import eventually

PATIENCE = 600 if IN_REAL_TIME else 90
RULES = yaml.safe_load((SERVICES / "prometheus" / "rules.yml").read_text())
ALERTS = [rule for group in RULES["groups"] for rule in group["rules"] if "alert" in rule]


def test_one_bad_rank_pages_once_and_healthy_jobs_page_nobody(
    serve, monitoring, training, captures, forks
):
    daemon = serve(config=f"packs: ['{captures}/amd/panels/gfx942']")
    monitoring.start_alertmanager().start_prometheus(daemon, scrape="3s")
    scripts = json.loads((training / "truth.json").read_text())["scripts"]
    for name in (name for name, truth in scripts.items() if truth["healthy"]):
        environ = {"FINITEWATCH_ENDPOINT": daemon.endpoint, "FINITEWATCH_JOB_ID": name}
        assert forks.run(training / name, **environ).returncode == 0
    options = "--to", daemon.endpoint, "--job-id"
    assert finitewatch("send", *options, "amd", captures / "amd" / "vcopy_mi300x").returncode == 0
    command = sys.executable, training / "ddp_one_bad_rank.py"
    assert finitewatch("run", *options, "4711", "--", *command).returncode == 0

    [resolved] = eventually(lambda: monitoring.pages("resolved"), PATIENCE)
    [page] = monitoring.pages()
    [incident] = daemon.report("4711")["incidents"]
    assert page["labels"] == resolved["labels"]
    assert page["labels"] == {
        "alertname": "FinitewatchTrainingDiverged",
        "job_id": "4711",
        "incident_id": incident["incident_id"],
        "severity": "critical",
    }
    summary = page["annotations"]["summary"]
    assert summary.startswith("Job 4711: On rank 1 at step 5, 3 NaN appeared in the input")
    assert "uncertain" not in summary
    assert len(monitoring.notifications) == 2
    assert monitoring.query('finitewatch_invalid_values_total{job_id="amd", cause="zero_division"}')
    masks = monitoring.query(
        'finitewatch_tensor_invalid_values_total{job_id=~"healthy.*"}', "job_id"
    )
    assert len(masks) == 2
    assert monitoring.query('count_over_time(ALERTS{job_id!=""}[1h])', "job_id").keys() == {
        ("4711",)
    }
    groups = monitoring.api("rules")["groups"]
    assert not [rule for group in groups for rule in group["rules"] if rule.get("lastError")]


def burst(daemon, job_id):
    with Client(daemon.endpoint, job_id=job_id, node="n1") as client:
        client.send({"kernel": "softmax", "residual": [math.nan] * 500})
        assert client.flush(30)


def check_chat_message(message, job_id):
    escaped = html.escape(job_id, quote=False)
    summary, node, advice, links = message["text"].splitlines()
    assert message["title"] == f"[critical] NaNBurst: job {escaped}"
    assert summary.startswith(f"Job {escaped}: On node n1, 'residual' arrived as NaN")
    assert (node, advice[:25]) == ("Node: n1", "`finitewatch explain JOB`")
    assert "text" not in message["mrkdwn_in"]
    page, runbook, silence = re.findall(r"<([^|<>]+)\|", links)
    assert page == message["title_link"]
    assert f"</span> {job_id}</h1>" in html.unescape(fetch(page)[1].decode())
    url, anchor = runbook.split("#")
    assert f'<h3 id="{anchor}">FinitewatchNaNBurst</h3>' in fetch(url)[1].decode()
    assert unquote(silence.partition("filter=")[2]) == f"{{job_id={json.dumps(job_id)}}}"


def test_a_burst_pages_once_with_working_links_through_a_restart_unless_silenced(serve, monitoring):
    daemon, odd = serve(), 'a "b" {{ c }} `d` <!channel> & e+f\\'
    burst(daemon, odd)  # it has ended before the first scrape
    burst(daemon, "4711")
    manual = (SERVICES.parent / "docs" / "alerts.md").read_text()
    silence = shlex.split(re.search(r"^amtool (silence add .*)", manual, re.M)[1])
    monitoring.start_alertmanager()
    eventually(lambda: monitoring.amtool(*silence, "--author=test").returncode == 0)
    monitoring.start_prometheus(daemon)
    check_chat_message(eventually(lambda: monitoring.chat, PATIENCE)[0], odd)
    assert "4711" in monitoring.amtool("alert", "query", "--silenced").stdout
    burst(daemon, "before the restart")
    daemon.kill()
    daemon.start()
    eventually(lambda: len(monitoring.pages("resolved")) == 2, PATIENCE)
    assert [page["annotations"]["summary"] for page in monitoring.pages()] == [
        f"Job {job_id}: On node n1, 'residual' arrived as NaN or Inf in kernel 'softmax'; "
        "that became a burst."
        for job_id in (odd, "before the restart")
    ]
    assert {page["labels"]["alertname"] for page in monitoring.pages()} == {"FinitewatchNaNBurst"}


def test_promtool_finds_each_alert_firing_quiet_and_resolved(program):
    path = SERVICES / "prometheus" / "rules.test.yml"
    subprocess.run([program("promtool"), "test", "rules", path], check=True)
    courses = dict.fromkeys((alert["alert"] for alert in ALERTS), "")
    for test in yaml.safe_load(path.read_text())["tests"]:
        for check in test.get("alert_rule_test", ()):
            courses[check["alertname"]] += "F" if "exp_alerts" in check else "-"
        courses = {name: f"{course}|" for name, course in courses.items()}
    assert not [name for name, course in courses.items() if not re.search("-F+-", course)]


def test_each_alert_has_a_severity_a_summary_and_a_runbook():
    manual = (SERVICES.parent / "docs" / "alerts.md").read_text()
    assert re.findall(r"^### (.+)", manual, re.M) == [alert["alert"] for alert in ALERTS]
    for alert in ALERTS:
        assert alert["labels"]["severity"] in ("critical", "warning")
        assert "$labels" in alert["annotations"]["summary"]
        assert alert["annotations"]["runbook"] == f"docs/alerts.md#{alert['alert'].lower()}"
        assert alert["annotations"]["runbook_url"].endswith(alert["annotations"]["runbook"])
