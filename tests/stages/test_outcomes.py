import pytest

from finitewatch.exporters.job_list import list_jobs
from finitewatch.reports.endings import earlier_endings, ending
from finitewatch.reports.explanation import headline
from tests.rig.offline import Offline
from tests.rig.training import send, steps


class Job:
    """Processes are named like `n1.0` for rank 0 of node n1, and `n1` for that node's launcher."""

    def __init__(self):
        self.run, self._alive, self._runs = Offline(), {}, 0

    def start(self, *names, attempt=0):
        self._runs += 1
        for name in names:
            node, _, rank = name.partition(".")
            source = {"rank": int(rank)} if rank else {"reporter": "launcher"}
            self._alive[name] = source | {"node": node, "attempt": attempt}
            self._alive[name]["sender"] = f"{name} {self._runs}"
            self.run.send({"kernel": ["k"]}, **self._alive[name])
        return self

    def end(self, name, exit_code=None, error=None):
        self.run.say("goodbye", exit_code=exit_code, error=error, **self._alive.pop(name))
        return self

    def kill(self, *names):
        for name in names:
            del self._alive[name]
        return self

    def wait(self):
        for _ in range(3):
            self.run.idle(50)
            for source in self._alive.values():
                self.run.say("heartbeat", **source)
        return self

    def check(self, outcome, exit_code, words, *earlier):
        [job] = list_jobs(self.run.snapshot())
        assert (job["outcome"], job["exit_code"]) == (outcome, exit_code)
        assert ending(job).startswith(words) if words else not ending(job)
        assert [text.partition(":")[0] for text in earlier_endings(job)] == list(earlier)


def test_a_job_runs_until_its_last_process_has_ended():
    job = Job().start("n1", "n1.0", "n1.1").end("n1.0", 1, "KeyError")
    job.check("running", None, "")
    job.end("n1.1", 143).end("n1", 1).check("failed", 1, "It raised KeyError on rank 0 of node n1")


def test_a_killed_rank_is_named_at_once_and_not_the_one_that_its_launcher_stopped():
    job = Job().start("n1", "n1.0", "n1.1").kill("n1.1").end("n1.0", 143).end("n1", 1)
    job.check("failed", 1, "It exited with code 1, after a failure on rank 1 of node n1")


def test_a_node_that_dies_is_named_and_not_those_that_time_out():
    job = Job().start("n1", "n1.0", "n2", "n2.1").kill("n2", "n2.1").wait()
    job.end("n1.0", 1, "CommunicationError").end("n1", 1)
    job.check("failed", 1, "It exited with code 1, after a failure on node n2")


def test_a_job_is_lost_if_any_launcher_is_and_runs_again_when_that_is_heard():
    job = Job().start("n1", "n2").end("n1", 0)
    source = job._alive["n2"]
    job.kill("n2").wait().check("lost", None, "It stopped without a goodbye on node n2")
    job.run.say("heartbeat", **source)
    job.check("running", None, "")


@pytest.mark.parametrize("codes", [(0, 9), (9, 0)])
def test_one_task_s_success_does_not_hide_another_s_failure(codes):
    job = Job().start("n1", "n2").end("n1", codes[0]).end("n2", codes[1])
    job.check("failed", 9, f"It exited with code 9, after a failure on node n{1 + codes.index(9)}")


def test_a_launcher_s_success_counts_before_its_children_s_failures():
    job = Job().start("n1", "n1.0", "n1.1").end("n1.0", 1, "KeyError").kill("n1.1")
    job.end("n1", 0).check("finished", 0, "")


def test_a_restart_that_succeeds_has_finished_and_keeps_the_failure_before_it():
    job = Job().start("n1", "n1.0").end("n1.0", 1, "OutOfMemoryError").start("n1.0", attempt=1)
    earlier = "An earlier run (attempt 0) ran out of memory on rank 0 of node n1."
    job.end("n1.0").end("n1", 0).check("finished", 0, "", earlier)


def test_a_requeue_keeps_the_node_that_died_although_that_is_noticed_later():
    job = Job().start("n1", "n2").kill("n2").end("n1", 143).start("n3", attempt=1000).wait()
    earlier = "An earlier run (attempt 0) stopped without a goodbye on node n2"
    job.end("n3", 0).check("finished", 0, "", earlier)


def test_an_id_that_is_used_again_has_the_outcome_of_its_latest_run():
    job = Job().start("n1").end("n1", 2).start("n1").end("n1", 0)
    earlier = "An earlier run (attempt 0) exited with code 2, after a failure on node n1."
    job.check("finished", 0, "", earlier)


def test_a_file_that_is_sent_afterwards_changes_no_outcome():
    job = Job().start("n1.0").end("n1.0", None, "ValueError")
    job.run.send({"kernel": ["k"]}, sender="file", imported=True)
    job.run.say("goodbye", sender="file", imported=True)
    job.check("failed", None, "It raised ValueError")


def test_a_failure_without_a_nan_opens_no_incident():
    job = Job().start("n1", "n1.0").end("n1.0", 1, "OutOfMemoryError").end("n1", 1)
    assert job.run.incidents() == []


def test_an_incident_is_not_open_again_while_the_next_run_starts():
    job = Job().start("n1")
    send(job.run, 0, steps(6, 3), sender="rank")
    job.run.say("goodbye", sender="rank")
    job.end("n1", 1).run.say("hello", sender="next", reporter="launcher")
    [listed] = list_jobs(job.run.snapshot())
    assert (listed["outcome"], listed["incident_state"]) == ("running", "job_ended")
    assert headline(listed).startswith("In an earlier run, 2027-01-15 08:00 UTC: On rank 0")


@pytest.mark.parametrize("launchers", [(), ("n1", "n2")])
def test_a_killed_rank_is_named_and_not_the_one_that_lost_contact_with_it(launchers):
    job = Job().start(*launchers, "n1.0", "n2.1").kill("n2.1").end("n1.0", 1, "CommunicationError")
    for name in launchers:
        job.end(name, 1)
    job.wait().check("failed", 1, "It exited with code 1, after a failure on rank 1 of node n2")


def test_an_exception_is_named_although_another_rank_was_heard_to_lose_contact_first():
    job = Job().start("n1.0", "n2.1").end("n1.0", 1, "CommunicationError")
    job.end("n2.1", 1, "KeyError").check("failed", 1, "It raised KeyError on rank 1 of node n2")


def test_an_exception_is_named_and_not_the_rank_that_was_killed_for_it():
    job = Job().start("n1", "n1.0", "n2.1").end("n1.0", 1, "KeyError").kill("n2.1").end("n1", 1)
    job.check("failed", 1, "It raised KeyError on rank 0 of node n1")


def test_a_job_that_is_stopped_names_no_place_however_its_ranks_end():
    job = Job().start("n1", "n1.0", "n1.1").kill("n1.1").end("n1.0", 1, "CommunicationError")
    job.end("n1", 130).check("failed", 130, "It was stopped by SIGINT.")


def test_a_failure_that_a_launcher_has_expected_is_not_taken_for_that_of_another_node():
    job = Job().start("n1", "n1.0", "n2").end("n1.0", 1, "ValueError").end("n1", 0).end("n2", 2)
    job.check("failed", 2, "It exited with code 2, after a failure on node n2")


def test_a_later_step_without_a_launcher_is_a_run_of_its_own():
    job = Job().start("n1").end("n1", 0)
    job.run.idle(30)
    job.start("n1.0").end("n1.0", 1, "ValueError").check("failed", 1, "It raised ValueError")
