import math

from finitewatch.exporters.job_list import list_incidents
from finitewatch.history.past import Span
from finitewatch.stages.incidents.thresholds import Thresholds
from tests.history.folder import Folder

MINUTE_NS = 60 * 10**9


def launches(*kernels, flops=1e6):
    return {"kernel": list(kernels), "duration_ns": 1000, "flops": flops, "dram_bytes": 4096}


def fault(step):
    row = {"turn": step, "step": step, "fault_turn": step, "fault_step": step}
    site = {"record": "tensor", "role": "origin", "phase": "forward", "module": "m", "nan": 2}
    return [row | site, row | {"record": "step", "damaged": 1}]


def kernels(report):
    return [(each["kernel"], each["launches"]) for each in report["kernels"]]


def test_a_past_roofline_equals_the_live_one_down_to_the_order_of_its_kernels(tmp_path):
    folder = Folder(tmp_path)
    for batch in (
        launches("z", "b", "m"),
        launches("y", "a", "z", flops=math.inf),
        {"kernel": "c"},
    ):
        folder.send(batch, gpu_model="NVIDIA H200")
        folder.send(launches("theirs"), "other")
        folder.idle(40)
        folder.commit()
    assert folder.past_roofline() == folder.roofline()


def test_counter_sets_that_took_turns_in_different_files_still_make_a_point(tmp_path):
    folder = Folder(tmp_path, "metrics:\n  dram_bytes:\n    expr: 32 * (`mem.reads` + writes_n)\n")
    for counter in ("mem.reads", "writes_n"):
        folder.send({"kernel": "k", "duration_ns": 10, "flops": 640, counter: 1})
        folder.commit()
    assert folder.past_roofline() == folder.roofline()
    assert folder.past_roofline()["kernels"][0]["levels"]["dram"]["intensity"] == 10


def test_a_range_takes_the_minutes_that_it_overlaps_and_warns_if_there_are_none(tmp_path):
    folder = Folder(tmp_path)
    start_ns = folder.now_ns
    for kernel in "abc":
        folder.send(launches(kernel))
        folder.snapshot()
        folder.now_ns += MINUTE_NS
    folder.commit()

    def within(since, until):
        return folder.past_roofline(span=Span(start_ns + since, start_ns + until))

    assert kernels(within(1, MINUTE_NS)) == [("b", 1)]
    assert kernels(within(0, 2 * MINUTE_NS - 1)) == [("a", 1), ("b", 1)]
    assert kernels(within(1, 2)) == [] and "none of this job's" in within(1, 2)["warnings"][0]


def test_an_id_that_was_used_again_gives_its_latest_run_and_a_range_gives_the_others(tmp_path):
    folder = Folder(tmp_path, expire_after_seconds=2, thresholds=Thresholds(keep_seconds=2))
    live = []
    for step, kernel in enumerate(("old", "new")):
        folder.send(launches(kernel), sender=kernel)
        folder.tensors(fault(step), sender=kernel)
        folder.say("goodbye", sender=kernel)
        live.append((folder.now_ns, list_incidents(folder.snapshot(), "job")))
        folder.idle(10)  # in the same pass as the next run's first records
    folder.commit()
    (old_ns, old), (_, new) = live
    assert folder.past_report() == new
    assert folder.past_report(span=Span(until_ns=old_ns)) == old
    earlier = [each | {"earlier_run": True} for each in old["incidents"]]
    assert folder.past_report(span=Span())["incidents"] == new["incidents"] + earlier
    assert kernels(folder.past_roofline()) == [("new", 1)]
    assert kernels(folder.past_roofline(span=Span())) == [("old", 1), ("new", 1)]


def test_history_keeps_the_incidents_that_memory_has_no_room_for(tmp_path):
    folder = Folder(tmp_path, thresholds=Thresholds(max_per_job=2))
    for attempt in range(4):
        folder.tensors(fault(attempt), attempt=attempt, sender=str(attempt))
        folder.idle(1)
        folder.commit()
    assert [each["attempt"] for each in folder.past_report()["incidents"]] == [3, 2, 1, 0]


def test_incidents_that_turn_out_to_be_one_are_reported_as_one(tmp_path):
    folder = Folder(tmp_path)
    for rank, step, count in ((0, 5, 1), (1, 3, 2), (2, 4, 1)):
        row = {"record": "step", "turn": step, "step": step, "fault_turn": step, "fault_step": step}
        folder.tensors([row | {"bad_losses": 1}], node=f"n{rank}", rank=rank)
        folder.commit()
        assert len(folder.incidents()) == count
    assert folder.past_report()["incidents"] == folder.incidents()
    assert folder.select("SELECT count(*) FROM incidents WHERE state = 'merged'") == [(1,)]
