import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

from finitewatch.files.importer import spool
from finitewatch.files.importer.delivery import UnansweredError
from finitewatch.files.importer.watch import FolderWatch
from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.errors import ReadError
from tests.rig.files import written
from tests.rig.waiting import eventually

ROWS = "kernel,duration_ns\na,1\nb,2\n"
# rocprofv3's files, with counter sets that split even the formula of one quantity.
WRITER = """
import itertools, sys, time
from pathlib import Path
SETS = [
    {"SQ_INSTS_VALU_ADD_F32": 10, "SQ_INSTS_VALU_MUL_F32": 20, "TCC_EA_RDREQ_sum": 100},
    {"SQ_INSTS_VALU_TRANS_F32": 0, "SQ_INSTS_VALU_FMA_F32": 35, "TCC_EA_RDREQ_32B_sum": 0},
    {"SQ_INSTS_VALU_MFMA_MOPS_F16": 50, "TCC_EA_WRREQ_sum": 50, "TCC_EA_WRREQ_64B_sum": 50},
]
for number, counters in enumerate(itertools.cycle(SETS)):
    with Path(sys.argv[1], f"{number}_counter_collection.csv").open("w") as file:
        file.write("Dispatch_Id,Agent_Id,Kernel_Name,Counter_Name,Counter_Value,")
        file.write("Start_Timestamp,End_Timestamp\\n")
        for scale, kernel in enumerate(["small", "large"], 1):
            for name, value in counters.items():
                file.write(f"{scale},2,{kernel},{name},{value * scale},1000,3000\\n")
            file.flush()
            time.sleep(0.3)  # longer than the watcher's settling time
"""


@pytest.fixture
def spawn():
    started = []

    def start(*arguments, **options):
        started.append(subprocess.Popen([sys.executable, *map(str, arguments)], **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "captures").mkdir()
    return tmp_path / "captures"


class Watch:
    """A FolderWatch on a clock of its own, under a job of its own."""

    def __init__(self, folder, daemon):
        self._folder, self._daemon, self._now = folder, daemon, 0
        self.job_id = folder.parent.name
        self.start()

    def start(self):
        self._watch = FolderWatch(
            self._folder, self.job_id, self._daemon.endpoint, ReadContext(), 2
        )

    def restart(self):
        self._watch.close()
        self.start()

    def after(self, seconds, keep_waiting=lambda waited: waited < 20):
        outcomes = []
        for step in (0, seconds):
            self._now += step
            outcomes += self._watch.poll(self._now, keep_waiting)
        return [(o.path.name, o.records if o.source else o.remarks[0]) for o in outcomes]

    @property
    def records(self):
        return self._daemon.jobs()[self.job_id]["records"]


@pytest.fixture
def watch(folder, daemon):
    return Watch(folder, daemon)


def test_points_are_built_from_rotating_files_while_their_writer_runs(folder, serve, spawn):
    daemon = serve()
    command = ("-m", "finitewatch", "send", "--watch", folder, "--to", daemon.endpoint)
    options = ("--settle", "0.1", "--format", "json")
    watcher = spawn(*command, *options, stdout=subprocess.PIPE)
    writer = spawn("-c", WRITER, folder)
    sent = [json.loads(watcher.stdout.readline()) for _ in range(3)]
    for scale, kernel in enumerate(daemon.roofline("captures")["kernels"], 1):
        assert kernel["mean_flops"] == pytest.approx(scale * (64 * 100 + 512 * 50))
        assert kernel["levels"]["dram"]["mean_bytes"] == pytest.approx(scale * 64 * 150)
        assert kernel["flop_rate"] == pytest.approx(kernel["mean_flops"] / 2e-6)
        assert (kernel["flops_source"], kernel["levels"]["dram"]["excluded"]) == ("measured", None)
    assert scale == 2
    assert writer.poll() is None
    assert [row["records"] for row in sent] == [2, 2, 2]

    watcher.kill()
    watcher.wait()
    watcher = spawn(*command, *options, stdout=subprocess.DEVNULL)
    time.sleep(1)
    writer.kill()
    writer.wait()
    launches = sum(max(0, path.read_text().count("\n") // 3) for path in folder.glob("*.csv"))
    eventually(lambda: daemon.jobs()["captures"]["records"] >= launches)
    watcher.send_signal(signal.SIGTERM)
    assert watcher.wait(20) == 0
    assert daemon.jobs()["captures"]["records"] == launches


def test_a_file_is_sent_once_through_restarts_renames_and_touches(folder, watch):
    path = written(folder, {"run/a.csv": ROWS, "b.csv.tmp": ROWS, ".c.csv": ROWS})
    assert watch.after(1) == []
    assert watch.after(1) == [("a.csv", 2)]
    watch.restart()
    assert watch.after(5) == []
    path = path.rename(folder / "moved.csv")
    watch.restart()
    assert watch.after(5) == []
    os.utime(path, (1, 1))
    assert watch.after(5) == []
    (folder / "b.csv.tmp").rename(folder / "b.csv")  # the same content, but another file
    assert watch.after(5) == [("b.csv", 2)]
    assert watch.records == 4


def test_a_file_that_grows_sends_the_rest_and_one_that_is_replaced_sends_all(folder, watch):
    path = written(folder, {"a.csv": ROWS})
    watch.after(5)
    path.write_text(f"{ROWS}c,3\n")
    assert watch.after(5) == [("a.csv", 1)]
    path.write_text(f"{ROWS.replace('1', '7')}c,3\nd,4\n")
    assert watch.after(5) == [("a.csv", 4)]


def test_a_half_written_file_waits(folder, watch):
    with (folder / "open.csv").open("w") as file:
        file.write(ROWS)
        file.flush()
        assert watch.after(3600) == []
    assert watch.after(1) == [("open.csv", 2)]

    written(folder, {"cell.csv": f"{ROWS}c,12", "row.csv": "kernel,x,y\na,1,2\nb"})
    ((name, cause),) = watch.after(3)
    assert (name, "row.csv:3: the row has 1 cells" in cause) == ("row.csv", True)
    assert watch.after(3) == []
    written(folder, {"cell.csv": f"{ROWS}c,1234\n", "row.csv": "kernel,x,y\na,1,2\nb,3,4\n"})
    assert sorted(watch.after(3)) == [("cell.csv", 3), ("row.csv", 2)]


@pytest.mark.parametrize("answers", range(1, 6))
def test_a_delivery_that_was_cut_off_counts_once(folder, watch, monkeypatch, answers):
    monkeypatch.setattr(spool, "_BATCH_BYTES", 1)  # a batch for each record
    written(folder, {"a.csv": f"{ROWS}c,3\nd,4\ne,5\n"})
    iterate = spool.Spooled.__iter__

    def cut_off(spooled):
        for number, batch in enumerate(iterate(spooled), 1):
            yield batch
            if number == answers:
                raise UnansweredError

    with monkeypatch.context() as patch, pytest.raises(UnansweredError):
        patch.setattr(spool.Spooled, "__iter__", cut_off)
        watch.after(5)
    assert watch.records == answers
    watch.restart()
    assert watch.after(5) == [("a.csv", 5)]
    assert watch.records == 5


def test_passes_and_their_join_are_never_both_sent(folder, watch):
    table = "Dispatch_ID,Kernel_Name,SQ_WAVES\n0,k,1\n"
    (folder / "old" / "perfmon").mkdir(parents=True)
    names = ("old/pmc_perf_0.csv", "old/SQ_LEVEL_WAVES.csv", "new/results_pmc_perf_0.csv")
    written(folder, dict.fromkeys(names, table))
    assert watch.after(5) == [("results_pmc_perf_0.csv", 1)]
    written(folder, dict.fromkeys(("old/pmc_perf.csv", "new/pmc_perf.csv"), table))
    assert watch.after(5) == [("pmc_perf.csv", 1)]
    assert watch.records == 2


def test_the_list_of_sent_files_is_locked_and_has_a_version(folder):
    def open_watch():
        return closing(FolderWatch(folder, "j", "tcp://127.0.0.1:1", ReadContext(), 2))

    with open_watch(), pytest.raises(ReadError, match="another `send --watch` is watching"):
        open_watch()
    (folder / ".finitewatch-sent").write_text('{"format_version": 1}\n{"path": "torn')
    with open_watch():
        assert (folder / ".finitewatch-sent").read_text() == '{"format_version": 1}\n'
    (folder / ".finitewatch-sent").write_text('{"format_version": 2}\n')
    with pytest.raises(ReadError, match="has format version 2"):
        open_watch()
