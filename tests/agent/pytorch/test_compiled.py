"""Compiled, graphed and transformed jobs name the origin that the eager job does."""

import os

import pytest

from tests.jobs.parts import line_of
from tests.rig.job_cases import BLIND, DAMAGE, JOBS, case, check
from tests.rig.marks import thorough

GATE = "blocks.1.gate"
WAYS = (
    *("model", "block", "loss", "step", "function", "model+break", "model+dropout"),
    *("model+checkpoint", "block+checkpoint", "block+reentrant"),
)
BACKWARD = ("model", "model+break", "block+reentrant")
ON_A_GPU = ("overhead", "graph", "graph+model", "graph+block", "graph+last", "callables")


@pytest.fixture
def train(watch):
    def run(*arguments, **environ):
        return watch(*arguments, script="compiled.py", **environ)[0]

    return run


def check_gate(report, phase, *, has_line=True):
    origin = check(report, case("", DAMAGE, 4, phase, GATE))
    assert report["training"]["blind_spots"] == []
    if has_line:
        assert (origin["file"], origin["line"]) == line_of(f"{phase} gate")
        assert origin["op"] == {"forward": "aten.exp", "backward": "SqrtBackward0"}[phase]


@pytest.mark.parametrize(
    ("way", "phase"),
    [
        *((way, "forward") for way in ("eager", *WAYS)),
        ("eager", "backward"),
        *((way, "backward") if way in BACKWARD else thorough(way, "backward") for way in WAYS),
    ],
)
def test_the_module_is_named_and_graphs_losses_and_generators_stay(train, way, phase):
    # The `eager` backend compiles in half the time, but makes no backward graph.
    backend = os.environ.get("JOB_BACKEND", "eager" if phase == "forward" else "aot_eager")
    check_gate(train("train", way, phase, JOB_BACKEND=backend), phase, has_line=way != "eager")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("way", "phase"),
    [("model", "backward"), thorough("block", "forward"), thorough("model+last", "forward")],
)
def test_it_is_the_same_when_counts_come_late_as_a_gpu_s_do(train, way, phase):
    check_gate(train("train", way, phase, LATE_READINGS="1"), phase)


def test_it_is_the_same_under_inductor(train):
    check_gate(train("train", "block+dropout", "backward", JOB_BACKEND="inductor"), "backward")


@pytest.mark.parametrize("way", ["model", thorough("step")])
def test_it_is_the_same_under_deep(train, way):
    check_gate(train("train", way, "forward", FINITEWATCH_DEEP="0-"), "forward")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("way", "phase"),
    [("graph", "forward"), ("graph+last", "backward"), ("graph+block", "backward")],
)
def test_it_is_the_same_inside_a_simulated_cuda_graph(train, way, phase):
    check_gate(train("train", way, phase, SIMULATED_GRAPHS="1"), phase, has_line="block" in way)


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("way", ON_A_GPU)
def test_it_is_the_same_inside_cuda_graphs(train, way, phase):
    report = train("train", way, phase, JOB_DEVICE="cuda")
    check_gate(report, phase, has_line=way in ("overhead", "graph+model", "graph+block"))


@pytest.mark.parametrize(
    "way", ["model", "block", *(pytest.param(each, marks=pytest.mark.gpu) for each in ON_A_GPU[:3])]
)
def test_masks_are_quiet_and_no_healthy_step_waits_for_a_gpu(train, way):
    report = train("train", way, "none", **({"JOB_DEVICE": "cuda"} if way in ON_A_GPU else {}))
    assert (report["incidents"], report["training"]["step"]) == ([], 7)


@pytest.mark.parametrize("way", ["model", thorough("step")])
def test_a_bad_batch_is_not_blamed_on_the_model(train, way):
    check(train("train", way, "input"), case("", DAMAGE, 4, "input"))


@pytest.mark.parametrize("way", ["eager", "model", "loss"])
def test_a_bad_label_is_not_blamed_on_a_mask(train, way):
    check(train("train", way, "loss"), case("", "invalid_loss", 4, "loss", state="recovered"))


@pytest.mark.parametrize("way", ["eager", "model"])
@pytest.mark.parametrize(("fault", "module"), [("head", "head"), ("loss", GATE), ("ignored", GATE)])
def test_a_large_output_that_waits_for_the_loss_hides_no_origin(train, way, fault, module):
    check(train("wide_output", way, fault), case("", DAMAGE, 4, "forward", module))


def test_an_output_that_always_has_nan_hides_no_later_fault(train):
    check_gate(train("missing_values"), "forward")


@pytest.mark.parametrize(
    ("way", "phase"),
    [("vmap", "backward"), ("grad", "forward"), ("vjp", "backward"), ("compiled", "backward")],
)
def test_the_module_is_named_inside_torch_func(train, way, phase):
    check_gate(train("transformed", way, phase), phase, has_line=way == "compiled")


def test_a_fault_that_does_not_recur_eagerly_is_uncertain(train):
    origin = check(train("transient"), case("", DAMAGE, 4, "forward", "", doubts=BLIND))
    assert "did not recur" in origin["note"]


def test_without_room_for_a_copy_the_origin_is_uncertain_and_says_why(train):
    report = train("train", "block", "backward", FINITEWATCH_COPY_LIMIT="0")
    origin = check(report, case("", DAMAGE, 4, "backward", "blocks.1", doubts=BLIND))
    assert "--copy-limit" in origin["note"]
    assert "--copy-limit" in report["training"]["blind_spots"][0]


def test_code_compiled_before_watching_is_a_blind_spot(forks, daemon):
    environ = {"FINITEWATCH_ENDPOINT": daemon.endpoint, "FINITEWATCH_JOB_ID": "late"}
    forks.run(JOBS / "compiled.py", "compiled_before_watching", watched=False, **environ)
    origin = daemon.report("late")["incidents"][0]["origin"]
    assert (origin["step"], origin["certain"]) == (4, False)
    assert "before watching began" in origin["note"]


@pytest.mark.parametrize("phase", ["forward", "backward", "input"])
@pytest.mark.parametrize(("way", "words"), [("scripted", "TorchScript"), ("threaded", "threads")])
def test_a_module_that_cannot_be_seen_makes_the_origin_uncertain(train, way, words, phase):
    report = train("hidden", way, phase)
    origin = report["incidents"][0]["origin"]
    assert (origin["step"], origin["phase"]) == (4, phase)
    assert words in report["training"]["blind_spots"][0]
    if (way, phase) == ("scripted", "input"):
        assert origin["certain"]
    else:
        assert (origin["doubts"], words in origin["note"]) == (["blind_spot"], True)


@pytest.mark.parametrize(
    ("job", "phase"),
    [
        *(("region", "backward"), ("branch", "backward"), ("made_on_the_fly", "forward")),
        *((job, phase) for job in ("own_update", "labels") for phase in ("forward", "backward")),
    ],
)
def test_subgraphs_updates_and_masked_labels_hide_no_origin(watch, job, phase):
    check_gate(watch(job, phase, script="compiled_graphs.py")[0], phase)


def test_a_bad_batch_that_the_graph_overwrites_is_still_the_origin(watch):
    report, _ = watch("scales_its_batch", "input", script="compiled_graphs.py")
    check(report, case("", DAMAGE, 4, "input"))


def test_a_loop_without_backward_or_an_optimizer_is_watched(watch):
    report, _ = watch("own_update", "backward", "eager", script="compiled_graphs.py")
    check_gate(report, "backward", has_line=False)


@pytest.mark.parametrize("job", ["labels", "compiled_loss"])
def test_a_compiled_function_s_bad_label_belongs_to_the_loss(watch, job):
    origin = check(watch(job, "loss", script="compiled_graphs.py")[0], case("", DAMAGE, 4, "loss"))
    assert "'y'" in origin["tensor"]


@pytest.mark.parametrize(
    ("job", "fault", "words"),
    [
        ("compiled_autograd", "backward", "compiled autograd"),
        ("exported", "forward", "exported"),
        thorough("differs_under_inductor", "random", "drew other ones"),
        thorough("differs_under_inductor", "rounding", "float16 overflow"),
    ],
)
def test_an_origin_that_may_be_elsewhere_is_uncertain(watch, job, fault, words):
    [incident] = watch(job, fault, script="compiled_graphs.py")[0]["incidents"]
    assert (incident["origin"]["doubts"], words in incident["origin"]["note"]) == (
        ["blind_spot"],
        True,
    )
