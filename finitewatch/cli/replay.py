"""`finitewatch replay`."""

import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finitewatch.cli.terminal import TableOrJson, fail, print_json, say
from finitewatch.reports.roofline.captions import printable

if TYPE_CHECKING:
    from finitewatch.agent.capture.folder import Description
    from finitewatch.agent.capture.verdict import Verdict

_SITE = (
    *("phase", "model", "module", "module_type", "tensor", "dtype", "op", "file", "line"),
    *("nan", "posinf", "neginf", "elements"),
)


def replay(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A captured step, or a folder for its newest.")
    ],
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The job's own command.")
    ],
    max_steps: Annotated[
        int,
        typer.Option(
            min=0,
            help="If the fault does not recur at once and its step is no later than this, "
            "let the job train up to that step and try there.",
        ),
    ] = 50,
    form: Annotated[
        TableOrJson, typer.Option("--format", help="How to print the result.")
    ] = TableOrJson.TABLE,
) -> None:
    """Run a captured step again, eagerly, and name the operator and the line."""
    from finitewatch.agent.capture.folder import CaptureError, newest_capture

    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the job is ended too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        folder, ranks = newest_capture(folder)
        verdict = _replay(folder.absolute(), ranks, command, max_steps)
    except CaptureError as error:
        fail(error)
    except OSError as error:
        fail(f"cannot run {command[0]}: {error.strerror}")
    first = ranks[0]
    report = {
        "result": verdict.result,
        "reason": verdict.reason,
        "origin": verdict.origin and _site(verdict.origin, first),
        "job_id": first.job_id,
        "capture": str(folder),
        "captured_origin": _site(first.origin, first),
    }
    if form is TableOrJson.JSON:
        print_json(report)
    else:
        print("\n".join(map(printable, _lines(report))))


def _replay(
    folder: Path, ranks: "list[Description]", command: list[str], max_steps: int
) -> "Verdict":
    from finitewatch.agent.capture.plan import Plan
    from finitewatch.agent.capture.verdict import Result, Verdict, verdict_of
    from finitewatch.agent.launch.replay import run_replay

    first = ranks[0]
    job = first.rank, first.world_size, first.is_replicated, first.device
    plan = Plan(str(folder), *job, first.origin["phase"], at_step=None)
    say(f"finitewatch: replaying step {first.step} of rank {first.rank} from {folder}")
    outcome = run_replay(command, plan, first.expect)
    if isinstance(outcome, int):
        reason = f"The command ended with exit code {outcome} and never ran the captured model."
        return Verdict(Result.INCONCLUSIVE, reason)
    verdict = verdict_of(ranks, outcome, is_at_its_step=first.step == 0)
    if verdict.result is not Result.REPRODUCED and 0 < first.step <= max_steps:
        say(f"finitewatch: it did not recur as the first step; training up to step {first.step}")
        outcome = run_replay(command, replace(plan, at_step=first.step), first.expect)
        if not isinstance(outcome, int):
            return verdict_of(ranks, outcome, is_at_its_step=True)
    return verdict


def _site(origin: dict[str, Any], first: "Description") -> dict[str, Any]:
    return {"step": first.step, "rank": first.rank} | {name: origin.get(name) for name in _SITE}


def _lines(report: dict[str, Any]) -> list[str]:
    from finitewatch.stages.incidents.summary import counts_of

    lines = [f"{report['result']}: {report['reason']}"]
    if origin := report["origin"]:
        place = f" at {origin['file']}:{origin['line']}" if origin["file"] else ""
        maker = f"{origin['op']}{place} made" if origin["op"] else f"{origin['tensor']} has"
        lines.append(
            f"{maker} {counts_of(origin)} of {origin['elements']:,} {origin['dtype']} values"
        )
    return lines
