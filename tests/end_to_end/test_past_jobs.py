"""A dozen jobs end and expire, and the daemon restarts. An operator then asks what happened."""

import csv
import json
import os
import shutil
import subprocess
import sys

import pytest

from finitewatch.history.sql import select
from tests.rig.browser import find, open_browser, texts
from tests.rig.daemon_process import DaemonProcess, finitewatch
from tests.rig.job_cases import JOBS
from tests.rig.stored import CONFIG, STORED
from tests.rig.waiting import eventually

PACK = "metrics: {hit_ratio: {expr: hits / (hits + misses)}}"
ENDINGS = [sys.executable, JOBS / "endings.py"]
# By id: the status, the outcome, the exit code, and how the page spells the last two.
EXPECTED = {
    "healthy": ("ok", "finished", 0, "finished"),
    "masks": ("ok", "finished", None, "finished"),
    "scaled": ("ok", "finished", None, "finished"),
    "diverged": ("critical", "finished", None, "finished"),
    "died": ("critical", "failed", 1, "failed (exit 1)"),
    "no memory": ("failed", "failed", 1, "failed (exit 1)"),
    "too large": ("failed", "failed", 1, "failed (exit 1)"),
    "killed": ("failed", "failed", 137, "failed (SIGKILL)"),
    "..": ("failed", "failed", 3, "failed (exit 3)"),
    "cancelled": ("failed", "failed", 143, "failed (SIGTERM)"),
    "vanished": ("lost", "lost", None, "lost"),
    "empty": ("no_data", "no_data", 0, "no data"),
}
RECURS = "Node n7 recurs: 4 of its 6 jobs went wrong there first (1 NaN, 2 failed, 1 lost)."


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, forks):
    config = "jobs: {expire_after_seconds: 1, silent_after_seconds: 20}"
    daemon = DaemonProcess(tmp_path_factory.mktemp("past"), config=config, pack=PACK).start()

    def variables(job_id, node, user="ana"):
        names = {"FINITEWATCH_JOB_ID": job_id, "NODE_NAME": node, "FINITEWATCH_USER": user}
        return names | {"FINITEWATCH_ENDPOINT": daemon.endpoint}

    def run(command, *where):
        return finitewatch("run", "--", *command, env=os.environ | variables(*where)).returncode

    try:
        subprocess.run([*ENDINGS, "killed"], env=os.environ | variables("vanished", "n7"))
        assert run([*ENDINGS, "healthy"], "healthy", "n7") == 0
        assert run([*ENDINGS, "runs_out_of_memory"], "no memory", "n7", "bo") == 1
        assert run([*ENDINGS, "killed"], "killed", "n7") == -9
        assert run([*ENDINGS, "exits"], "..", "n2") == 3
        assert run(["sh", "-c", "kill $$"], "cancelled", "n7") == -15
        assert run(["true"], "empty", "n1") == 0
        forks.run(JOBS / "endings.py", "too_large", **variables("too large", "n3", "bo"))
        forks.run(JOBS / "compiled.py", "train", "eager", "none", **variables("masks", "n1"))
        for job_id, node, *arguments in (
            ("scaled", "n2", "scaler", "3", "1e12", "27"),
            ("diverged", "n7", "fault", "forward"),
            ("died", "n1", "raises", "input"),
        ):
            forks.run(JOBS / "loops.py", *arguments, **variables(job_id, node))
        eventually(lambda: not daemon.jobs(), 90)
        daemon.stop()
        yield daemon.start()
    finally:
        daemon.kill()


def ask(daemon, *arguments):
    done = finitewatch(*arguments, "--url", daemon.url)
    assert done.returncode == 0, done.stderr
    return done


def listed(daemon, query):
    status, body = daemon.get(f"/api/v1/jobs?since=1h&{query}")
    assert status == 200, body
    return {job["job_id"] for job in json.loads(body)["jobs"]}


def test_status_lists_each_job_with_its_outcome_and_names_the_node_that_recurs(daemon):
    jobs = json.loads(ask(daemon, "status", "--since", "7d", "--format", "json").stdout)["jobs"]
    found = {job["job_id"]: (job["status"], job["outcome"], job["exit_code"]) for job in jobs}
    assert found == {job_id: each[:3] for job_id, each in EXPECTED.items()}
    assert [job["job_id"] for job in jobs[:2]] == ["died", "diverged"]
    table = ask(daemon, "status", "--since", "7d").stdout
    assert table.endswith(f"\n{RECURS}\n")
    for words in (
        "It ran out of memory on node n7.",
        "It ran out of memory on rank 0 of node n3.",
        "It was killed by SIGKILL on node n7",
        "It was stopped by SIGTERM.",
    ):
        assert words in table
    assert "--since 1d, history adds 12 jobs: 2 critical, 5 failed" in ask(daemon, "status").stderr


def test_by_node_counts_each_job_once_where_its_fault_began(daemon):
    rows = csv.DictReader(
        ask(daemon, "status", "--by", "node", "--format", "csv").stdout.split("\n")
    )
    found = [(row["node"], row["jobs"], row["nan"], row["all_jobs"]) for row in rows]
    assert found[0] == ("n7", "4", "1", "6")
    assert set(found[1:]) == {("n1", "1", "1", "3"), ("n2", "1", "0", "2"), ("n3", "1", "0", "1")}


def test_filters_and_words_narrow_the_list(daemon):
    assert listed(daemon, "user=bo") == {"no memory", "too large"}
    assert listed(daemon, "node=n1&node=n3&severity=ok&severity=failed") == {"masks", "too large"}
    assert listed(daemon, "outcome=lost") == {"vanished"}
    assert listed(daemon, "find=+BLOCKS.1++loops.py+") == {"diverged"}
    assert listed(daemon, "limit=0") == set()
    for query in ("severity=bad", "limit=-1", "since=yesterday", "since=1h&until=2h"):
        assert daemon.get(f"/api/v1/jobs?{query}")[0] == 400


def test_every_command_finds_a_job_in_history(daemon):
    assert "(failed (exit 3)): no incident." in ask(daemon, "explain", "..").stdout
    [kernel] = json.loads(daemon.get("/api/v1/job/roofline?job=..")[1])["kernels"]
    assert kernel["launches"] == 2
    found = ask(daemon, "analyze", "--job-id", "..", "-m", "hit_ratio", "--format", "json")
    [ratio] = json.loads(found.stdout)["metrics"]
    assert (ratio["value"], ratio["nan"]) == (0.25, 1)


def test_the_guide_s_sql_answers(daemon):
    page = (JOBS.parents[1] / "docs" / "look-back.md").read_text()
    statements = [block.partition("```")[0] for block in page.split("```sql\n")[1:]]
    assert len(statements) >= 6
    for statement in statements:
        with select(daemon.data_dir, statement.replace("4711", "diverged")) as (_, rows):
            assert list(rows), statement


@pytest.mark.parametrize("width", [1300, 375], ids=["desktop", "phone"])
def test_a_browser_goes_through_it_with_no_error(daemon, program, tmp_path, width):
    def click(selector):
        find(browser, selector).click()
        eventually(lambda: browser.execute_script("return document.readyState") == "complete")
        assert texts(browser, "html", "scrollWidth")[0] <= width

    with open_browser(program, tmp_path, phone_width=width if width < 500 else None) as browser:
        browser.get(daemon.url)
        columns = (texts(browser, f"#jobs {each}") for each in ("a", ".badge", ".outcome"))
        assert {job_id: rest for job_id, *rest in zip(*columns, strict=True)} == {
            job_id: [each[0].replace("_", " "), each[3]] for job_id, each in EXPECTED.items()
        }
        assert texts(browser, "#recurring p") == [RECURS]
        click("#recurring a")
        assert texts(browser, "#places .name")[0] == "n7"
        click("#places a")
        assert len(texts(browser, "#jobs a")) == 6
        find(browser, "[name=find]").send_keys("  diverged ")
        eventually(lambda: texts(browser, "#jobs a") == ["diverged"])
        click("#jobs a")
        assert "from history" in texts(browser, "#head")[0]
        assert [each.split()[0] for each in texts(browser, "figcaption")] == [
            *("Loss", "Gradient", "Headroom")
        ]
        assert texts(browser, ".layers li") == [
            *("input", "stem", "blocks", "head", "loss", "0", "1", "linear", "act", "root")
        ]
        assert texts(browser, "li.origin, li.invalid") == ["head", "root"]
        assert len(texts(browser, "td.cell.origin")) == 1
        for job_id, words in {
            "masks": "usually a mask",
            "scaled": "A loss scaler overflows on purpose",
            "healthy": "A formula divided by zero",
            "..": "It exited with code 3",
        }.items():
            browser.get(daemon.url)
            click(f'#jobs a[title="{job_id}"]')
            assert words in texts(browser, "#incidents")[0]
        assert (
            daemon.get(texts(browser, "#roofline .controls a", "href")[0][len(daemon.url) :])[0]
            == 200
        )
        click("nav a")
        click('article a[href="alerts.md"]')
        assert texts(browser, "h1") == ["Alerts"]
        assert browser.get_log("browser") == []


def test_the_last_release_s_jobs_are_listed_with_an_unknown_outcome(serve, tmp_path):
    shutil.copytree(STORED / "v1" / "data", tmp_path / "data")
    daemon = serve(config=CONFIG)
    stored = json.loads((STORED / "v1" / "expected.json").read_text())["jobs"]
    jobs = json.loads(daemon.get("/api/v1/jobs?since=1970-01-01")[1])["jobs"]
    assert {job["job_id"]: (job["outcome"], job["severity"]) for job in jobs} == {
        # This daemon is the first to read that job's messages, its goodbye among them.
        job_id: ("finished" if job_id == "journalled" else "unknown", job["severity"])
        for job_id, job in stored.items()
    }
    for job in jobs:
        assert daemon.get(f"/?job={job['job_id']}&since=1970-01-01")[0] == 200
