"""The daemon's page, in headless Chromium."""

import math
from urllib.parse import quote

import pytest
from selenium.webdriver import ActionChains

from finitewatch import Client
from finitewatch.agent.client.client import InternalClient
from tests.rig.browser import find, open_browser, texts
from tests.rig.training import steps
from tests.rig.waiting import eventually

MARKUP = """</script><img src=x onerror="document.title='run'">{{ 7*7 }}&amp;"""
CEILINGS = {"bandwidth": {"dram": 1e12, "l2": 4e12}, "compute": {"fp32": 2e13}}


@pytest.fixture(scope="module")
def chromium(program, tmp_path_factory):
    with open_browser(program, tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    yield chromium
    complaints = [entry for entry in chromium.get_log("browser") if entry["source"] != "network"]
    chromium.get("about:blank")
    assert complaints == []


def test_jobs_appear_by_themselves_gravest_first_and_an_outage_shows(serve, browser):
    daemon = serve()
    browser.get(daemon.url)
    assert "No job has sent anything" in texts(browser, "#jobs")[0]
    assert texts(browser, "#jobs code") == [daemon.endpoint]
    for job_id, nans in (("few", 2), ("burst", 20), *((f"fine-{n}", 0) for n in range(198))):
        with Client(daemon.endpoint, job_id=job_id) as client:
            client.send({"kernel": "k", "x": [1.0, *[math.nan] * nans]})
    eventually(lambda: texts(browser, "#tally .badge") == ["1 critical", "1 warning", "198 ok"])
    assert texts(browser, "#jobs a")[:3] == ["burst", "few", "fine-197"]
    assert browser.title == "(1 critical) finitewatch"
    browser.execute_script("getSelection().selectAllChildren(document.querySelector('#jobs a'))")
    long_ids = [f"{'sweep-' * 8}{n}{'-seed' * 8}" for n in (1, 2)]
    for job_id in long_ids:
        with Client(daemon.endpoint, job_id=job_id) as client:
            client.send({"kernel": "k", "x": [math.nan] * 20})
    eventually(lambda: texts(browser, "#jobs a")[:3] == [*long_ids[::-1], "burst"])
    assert browser.execute_script("return String(getSelection())") == "burst"
    find(browser, "[name=user]").send_keys("nobody at all")
    eventually(lambda: texts(browser, "#jobs a") == ["Search all history", "see all jobs"])
    browser.get(f"{daemon.url}/?severity=warning")
    find(browser, "[name=find]").send_keys(" FEW ")
    eventually(lambda: texts(browser, "#jobs a") == ["few"])
    daemon.stop()
    eventually(find(browser, "#offline").is_displayed)
    daemon.start()
    eventually(lambda: not find(browser, "#offline").is_displayed())


@pytest.mark.parametrize("job_id", [MARKUP, "..", "a/b?c=%41#d+ é"])
def test_names_stay_text_and_nothing_comes_from_elsewhere(daemon, browser, job_id):
    with Client(daemon.endpoint, job_id=job_id, node=MARKUP, gpu_model=MARKUP) as client:
        work = {"duration_ns": 1000, "flops": 1e6, "dram_bytes": 1e5}
        client.send({"kernel": MARKUP, MARKUP: [math.nan] * 12} | work)
    daemon.jobs()
    browser.get(f"{daemon.url}/?find={quote(job_id)}")
    assert texts(browser, "#jobs a", "title") == [job_id]
    browser.get(texts(browser, "#jobs a", "href")[0])
    assert texts(browser, "h1") == [f"Jobs / {job_id}"]
    assert "<img src=x" in texts(browser, ".sentence")[0]
    kernel, _, *verdict = texts(browser, "#invalid td")
    assert (kernel, verdict) == (MARKUP, ["NaN", "input", "12"])
    eventually(lambda: texts(browser, ".dot"))
    ActionChains(browser).move_to_element(find(browser, ".dot")).perform()
    assert texts(browser, "[data-part=detail] code") == [MARKUP]
    assert texts(browser, "main img") == []
    loaded = browser.execute_script("return performance.getEntriesByType('resource')")
    assert {each["name"].startswith(f"{daemon.url}/") for each in loaded} == {True}


def test_the_roofline_is_drawn_to_scale_and_can_be_zoomed_and_filtered(daemon, browser):
    with Client(daemon.endpoint, job_id="roofline", ceilings=CEILINGS) as client:
        columns = {"duration_ns": 1000, "dram_bytes": 1e5, "l2_bytes": 2e5, "precision": "fp32"}
        flops = {"low": 1e4, "middle": 1e5, "high": 1e6, "broken": math.inf}
        client.send({"kernel": list(flops), "flops": list(flops.values())} | columns)
    daemon.jobs()
    browser.get(f"{daemon.url}/?job=roofline")
    eventually(lambda: len(texts(browser, ".dot")) == 6)

    def positions():
        script = "return [...document.querySelectorAll('.dot.dram')].map(e => e.getBBox())"
        return sorted(box["x"] for box in browser.execute_script(script))

    low, middle, high = positions()
    assert middle - low == pytest.approx(high - middle, abs=0.01) != 0
    assert len(texts(browser, ".roof")) == 3
    assert "broken: flops was +Inf in every launch" in texts(browser, "[data-part=notes]")[0]
    find(browser, "[value=l2]").click()
    assert (len(texts(browser, ".dot")), len(texts(browser, ".roof"))) == (3, 2)
    find(browser, "[data-part=find]").send_keys("hig")
    assert (texts(browser, ".kernels code"), len(texts(browser, ".dimmed"))) == (["high"], 2)
    before = positions()
    drag = ActionChains(browser).scroll_to_element(find(browser, "[data-part=detail]"))
    drag.click_and_hold(find(browser, "svg")).move_by_offset(120, -80).release().perform()
    assert positions()[1] - positions()[0] > 3 * (before[1] - before[0])
    find(browser, "[data-part=reset]").click()
    assert positions() == before


def test_every_kernel_is_listed_with_its_bound_and_has_its_roof_highlighted(daemon, browser):
    names = [f"k{number}" for number in range(600)]
    work = {"flops": 1e6, "dram_bytes": 1e7, "precision": "fp32"}
    with Client(daemon.endpoint, job_id="many", ceilings=CEILINGS) as client:
        client.send({"kernel": names, "duration_ns": [1e5 - n for n in range(600)]} | work)
        client.send({"kernel": "gemm", "duration_ns": [6e4]} | work | {"flops": 1e9})
        client.send({"kernel": "all_reduce", "duration_ns": [1e8]})
    daemon.jobs()
    browser.get(f"{daemon.url}/?job=many")
    eventually(lambda: len(texts(browser, ".kernels code")) == 602)
    assert texts(browser, "[data-part=summary]")[0].startswith("Look first at all_reduce")
    assert texts(browser, ".kernels td")[:5] == ["k0", "0.06%", "memory (DRAM)", "10%", "90 µs"]
    assert len(texts(browser, ".roof.dram.applies")) == 1
    find(browser, "[data-part=find]").send_keys("gemm ")
    find(browser, ".kernels tbody tr").click()
    assert "compute-bound, at 83% of the fp32 roof" in texts(browser, "[data-part=detail]")[0]
    assert (
        len(texts(browser, ".applies"))
        == len(texts(browser, ".peak.applies, .dot.chosen")) / 2
        == 1
    )


def test_a_job_is_compared_with_another_from_its_page(daemon, browser):
    for job_id, time in (("../before", 1e5), (MARKUP + "after", 2e5)):
        with Client(daemon.endpoint, job_id=job_id) as client:
            client.send({"kernel": [MARKUP, "same"], "duration_ns": [time, 1e5]})
    daemon.jobs()
    browser.get(f"{daemon.url}/?job={quote(MARKUP)}after")
    eventually(lambda: texts(browser, ".kernels code"))
    find(browser, "[name=before]").send_keys("../before \n")
    eventually(lambda: texts(browser, ".slower td")[:3] == [MARKUP, "slower +100%", "±10%*"])
    assert texts(browser, "h1 a") == ["../before", MARKUP + "after"]
    assert texts(browser, "main img") == []
    assert daemon.get("/compare?before=nobody&after=same")[0] == 404


def test_the_map_follows_a_fault_as_it_happens_and_outlives_its_job(serve, browser):
    daemon = serve(config="jobs: {expire_after_seconds: 1}")
    browser.get(f"{daemon.url}/?job=7")
    assert texts(browser, "h1") == ["There is no job “7”"]
    courses = [steps(6, 3, role="received"), steps(6, 3)]
    clients = [InternalClient(daemon.endpoint, job_id="7", rank=rank) for rank in (0, 1)]

    def report(first, last):
        for client, course in zip(clients, courses, strict=True):
            client.send_tensor_records([row for batch in course[first:last] for row in batch])
            assert client.flush(30)
        daemon.jobs()

    def cells():
        return [name.removeprefix("cell ") for name in texts(browser, "td.cell", "className")]

    report(0, 2)
    eventually(lambda: (texts(browser, ".sentence"), cells()) == (["No incident."], ["clean"] * 4))
    report(2, 6)
    expected = [
        c for own in ("received", "origin") for c in [*["clean"] * 3, own, *["damaged"] * 2]
    ]
    eventually(lambda: cells() == expected)
    assert texts(browser, ".sentence")[0].startswith("On rank 1 at step 3")
    for client in clients:
        client.close()
    eventually(lambda: not daemon.jobs())
    eventually(lambda: "from history" in texts(browser, "#head")[0])
    assert (texts(browser, ".sentence")[0][:19], cells()) == ("On rank 1 at step 3", expected)
    with InternalClient(daemon.endpoint, job_id="7", rank=0) as again:
        again.send_tensor_records(steps(1)[0])
        eventually(lambda: texts(browser, ".sentence")[0] == "No incident in this run.")
    assert "UTC, attempt 0, an earlier run" in texts(browser, ".earlier p")[0]
    browser.get(daemon.url)
    assert texts(browser, "#jobs .badge") == ["critical", "ok"]
    browser.get(texts(browser, "#jobs a", "href")[0])
    assert (texts(browser, ".earlier"), cells()) == ([], expected)
    assert daemon.get("/?job=8")[0] == 404


def test_the_roofline_and_the_map_fit_a_phone(daemon, program, tmp_path):
    with InternalClient(daemon.endpoint, job_id="phone", rank=0, ceilings=CEILINGS) as client:
        client.send(
            {"kernel": ["a", "b"], "flops": [1e4, 1e6], "duration_ns": 1e3, "dram_bytes": 1e5}
        )
        client.send_tensor_records([row for batch in steps(60, 30) for row in batch])
    daemon.jobs()
    with open_browser(program, tmp_path, phone_width=375) as phone:
        phone.get(f"{daemon.url}/?job=phone")
        eventually(lambda: texts(phone, ".dot"))

        def boxes(selector):
            return [each.rect for each in phone.find_elements("css selector", selector)]

        assert len(cells := boxes("td.cell")) == 40
        assert len({cell["y"] for cell in cells}) == 1
        assert all(box["x"] + box["width"] <= 375 for box in cells + boxes("#roofline text"))
        assert min(box["height"] for box in boxes("#roofline text")) >= 11
        find(phone, ".kernels tbody tr").click()
        assert texts(phone, "[data-part=detail] code") == texts(phone, ".kernels code")[:1]
        before = boxes(".dot")
        find(phone, "[data-part=closer]").click()
        assert boxes(".dot") != before
