import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig.offline import Offline, catalog_of

ROOT = Path(__file__).parents[2]


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


@pytest.mark.parametrize(
    ("page", "records"),
    [("README.md", 3), ("docs/reference/python.md", 3), ("docs/reference/protocol.md", 1)],
)
def test_the_python_examples_deliver_their_records(serve, page, records):
    daemon = serve()
    environ = os.environ | {"FINITEWATCH_ENDPOINT": daemon.endpoint}
    subprocess.run(
        [sys.executable, "-c", example(page, "python")], env=environ, check=True, timeout=60
    )
    job = daemon.jobs()["4711"]
    assert (job["records"], job["state"]) == (records, "ended")


@pytest.mark.torch
def test_the_example_of_watching_finds_its_bad_input(serve):
    daemon = serve()
    environ = os.environ | {"FINITEWATCH_ENDPOINT": daemon.endpoint}
    code = example("docs/watch-a-job.md", "python")
    subprocess.run([sys.executable, "-c", code], env=environ, check=True, timeout=120)
    origin = daemon.report("4711")["incidents"][0]["origin"]
    assert (origin["step"], origin["step_source"], origin["phase"]) == (48_206, "job", "input")


def test_the_example_of_tensors_prints_what_it_shows():
    page = (ROOT / "docs/reference/python.md").read_text()
    code, shown = re.search(r"```python\n([^`]*)```\s*```text\n([^`]*)```", page).groups()
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == shown


def test_the_example_pack_loads():
    assert (
        "ipc" in catalog_of(example("docs/reference/formulas.md", "yaml")).rules_for({}).summaries
    )


def test_the_manual_lists_exactly_the_series_that_are_exported():
    documented = re.findall(
        r"^\| `(finitewatch_\w+)`", (ROOT / "docs/reference/series.md").read_text(), re.M
    )
    exported = re.findall(r"^# TYPE (finitewatch_\w+)", Offline().metrics().text, re.M)
    assert sorted(documented) == sorted(exported)


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
                words = (re.sub(r"[^\w -]", "", heading.lower()) for heading in headings)
                assert anchor in [each.replace(" ", "-") for each in words]


def test_the_files_that_the_architecture_page_names_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 40
    assert [name for name in names if not (ROOT / "finitewatch" / name).is_file()] == []
