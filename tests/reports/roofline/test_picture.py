import math
import signal
from contextlib import closing
from xml.etree import ElementTree

import pytest

from finitewatch.reports.roofline import drawing_process
from finitewatch.reports.roofline.drawing_process import DrawingError, DrawingProcess
from finitewatch.reports.roofline.measure_cpu import measure_cpu
from finitewatch.reports.roofline.picture import draw
from tests.rig.offline import Offline

ROOF = {"bandwidth": {"dram": 1e12, "l2": 4e12}, "compute": {"fp32": 2e13}}
MARKUP = '<script>alert("x")</script> & $\\frac{$ \x1b[2J'
SVG = "{http://www.w3.org/2000/svg}"


def report_of(records, **source):
    run = Offline()
    run.say("hello", **source)
    run.send(records, **source)
    return run.roofline()


def test_the_picture_has_roofs_names_and_excluded_points_with_markup_as_text():
    records = {"kernel": [MARKUP, "broken"], "duration_ns": 1000, "flops": 1e6, "l2_bytes": 1e5}
    report = report_of(records | {"dram_bytes": [1e4, math.nan]}, ceilings=ROOF)
    svg = ElementTree.fromstring(draw(report, "svg"))
    text = "\n".join(element.text or "" for element in svg.iter(f"{SVG}text"))
    for part in (
        "DRAM  1 TB/s",
        "fp32  20 TFLOP/s",
        "<script>alert",
        "dram_bytes was NaN",
        "broken",
    ):
        assert part in text
    assert not list(svg.iter(f"{SVG}script"))
    tips = sorted(title.text for title in svg.iter(f"{SVG}title"))
    assert len(tips) == 3
    assert tips[-1] == "broken\nL2: 10 FLOP/byte, 1 TFLOP/s"


def test_each_marker_has_the_tip_of_its_own_kernel():
    flops = {"b": 2e6, "above": 9e9, "a": 1e6, "c": 3e6}
    records = {"kernel": list(flops), "flops": list(flops.values())}
    report = report_of(records | {"duration_ns": 1000, "dram_bytes": 1e4}, ceilings=ROOF)
    links = ElementTree.fromstring(draw(report, "svg")).iter(f"{SVG}a")
    places = {title.text.split("\n")[0]: float(marker.get("x")) for title, marker in links}
    assert sorted(places, key=places.get) == ["a", "b", "c", "above"]


@pytest.mark.parametrize(
    "ceilings", [None, ROOF, {"compute": {"fp32": 1}}, {"bandwidth": {"x": 9}}]
)
@pytest.mark.parametrize("flops", [[], [0.0], [1e-290, 1e290]])
def test_empty_and_extreme_rooflines_are_drawn(flops, ceilings):
    records = {"kernel": [str(n) for n in flops], "duration_ns": 1, "flops": flops, "dram_bytes": 1}
    assert draw(report_of(records, ceilings=ceilings), "png").startswith(b"\x89PNG")


@pytest.fixture
def drawing():
    with closing(DrawingProcess()) as drawing:
        yield drawing


def test_a_child_that_a_bad_report_ends_is_replaced(drawing):
    with pytest.raises(DrawingError, match="the drawing process ended"):
        drawing.draw({}, "svg")
    assert b"<svg" in drawing.draw(report_of({"kernel": "k"}), "svg")


def test_a_hung_child_is_replaced_even_if_the_request_cannot_be_sent(drawing, monkeypatch):
    report = report_of({"kernel": "k"})
    drawing.draw(report, "svg")
    drawing._child[0].send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(DrawingError):
        patch.setattr(drawing_process, "_TIMEOUT_SECONDS", 0.2)
        drawing.draw(report | {"padding": "x" * (8 << 20)}, "svg")
    assert drawing.draw(report, "png").startswith(b"\x89PNG")


def test_the_child_ends_when_the_parents_end_of_the_connection_closes(drawing):
    drawing.draw(report_of({"kernel": "k"}), "svg")
    process, connection = drawing._child
    connection.close()  # as the kernel does when the daemon is killed
    assert process.wait(30) == 0


def test_the_cpus_roof_is_measured_in_base_units():
    roof = measure_cpu(0.3)
    assert 1e8 < roof.bandwidth["dram"] < 1e13
    assert all(1e8 < roof.compute[precision] < 1e14 for precision in ("fp32", "fp64"))
