"""Record step time before, in and after two torch.profiler windows.

Every run is a fresh process, because CUPTI stays attached to the one that used it. The control
never opens a profiler, so it shows how far step time drifts on its own.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

PHASE_S = 0.7
WINDOW_STEPS = 50
RUN_TIMEOUT_S = 25
VARIANTS = ("control", "default", "teardown")


def time_step(step: Callable[[], None]) -> float:
    started = time.perf_counter()
    step()
    return (time.perf_counter() - started) * 1e6


def time_phase(step: Callable[[], None]) -> list[float]:
    deadline = time.monotonic() + PHASE_S
    times_us: list[float] = []
    while len(times_us) < WINDOW_STEPS or time.monotonic() < deadline:
        times_us.append(time_step(step))
    return times_us


def report(phase: str, times_us: list[float], **extra: object) -> None:
    deciles = statistics.quantiles(times_us, n=10, method="inclusive")
    summary = {
        "phase": phase,
        "steps": len(times_us),
        "p10_us": round(deciles[0], 1),
        "median_us": round(deciles[4], 1),
        "p90_us": round(deciles[8], 1),
        "max_us": round(max(times_us), 1),
    }
    # A line per phase, so that a crash or a hang keeps the phases before it.
    print(json.dumps(summary | extra), flush=True)


def run_phases(mode: str, variant: str) -> None:
    from tiny_model import build_step
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    step = build_step(mode)
    time_phase(step)
    report("before", time_phase(step))
    for window in (1, 2):
        if variant != "control":
            profiler = profile(
                activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], record_shapes=True
            )
            start_us = time_step(profiler.start)
            times_us = [time_step(step) for _ in range(WINDOW_STEPS)]
            stop_us = time_step(profiler.stop)
            events = profiler.profiler.kineto_results.events()
            report(
                f"window_{window}",
                times_us,
                start_us=round(start_us),
                stop_us=round(stop_us),
                gpu_events=sum(event.device_type() == DeviceType.CUDA for event in events),
                teardown_cupti=os.environ.get("TEARDOWN_CUPTI"),
            )
            del events, profiler
        report(f"after_{window}", time_phase(step))


def run_process(mode: str, variant: str) -> dict[str, object]:
    env = {name: value for name, value in os.environ.items() if name != "TEARDOWN_CUPTI"}
    if variant == "teardown":
        env["TEARDOWN_CUPTI"] = "1"
    command = [sys.executable, __file__, "--run", mode, variant]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        timed_out = False
        try:
            output, _ = process.communicate(timeout=RUN_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            timed_out = True
            process.kill()
            output, _ = process.communicate()
    return {
        "mode": mode,
        "variant": variant,
        "exit_code": process.returncode,
        "timed_out": timed_out,
        "phases": [json.loads(line) for line in output.splitlines() if line.startswith("{")],
    }


def record(out: Path, repeats: int) -> None:
    with (out / "profiler_window.jsonl").open("w") as file:
        for _, mode, variant in itertools.product(range(repeats), ("eager", "graph"), VARIANTS):
            print(json.dumps(run_process(mode, variant)), file=file, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    role = parser.add_mutually_exclusive_group(required=True)
    role.add_argument("out", type=Path, nargs="?")
    role.add_argument("--run", nargs=2, metavar=("MODE", "VARIANT"), help="be one timed process")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    if args.run:
        run_phases(*args.run)
    else:
        record(args.out, args.repeats)
