"""A watched job's pace and memory with the daemon well, down, killed and stalled.

The job is a tiny model, so that it makes as many records a second as a job can. The four take
turns. The daemon is killed or stopped after the first turn.

    python benchmarks/outage.py [STEPS_A_TURN]
"""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TURNS = 30
FATES = {"well": None, "down": None, "killed": signal.SIGKILL, "stalled": signal.SIGSTOP}


def job():
    import torch

    torch.set_num_threads(1)
    model, x = torch.nn.Linear(4, 1), torch.ones(4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for steps in sys.stdin:
        started = time.perf_counter()
        for _ in range(int(steps)):
            optimizer.zero_grad()
            model(x).backward()
            optimizer.step()
        resident = re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]
        print(time.perf_counter() - started, int(resident) / 1024, flush=True)


def start(stack, fate):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    endpoint, command, daemon = (
        f"ipc://{folder}/socket",
        [sys.executable, "-m", "finitewatch"],
        None,
    )
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    if fate != "down":
        serve = ["serve", "--data-dir", folder, "--listen", endpoint, "--http", "127.0.0.1:0"]
        daemon = stack.enter_context(subprocess.Popen([*command, *serve], stderr=pipe))
        stack.callback(daemon.kill)
        daemon.stderr.readline()
    run = [*command, "run", "--to", endpoint, sys.executable, __file__, "job"]
    process = subprocess.Popen(run, stdin=pipe, stdout=pipe, stderr=quiet, text=True)
    return daemon, stack.enter_context(process)


def compare(steps):
    results = {fate: [] for fate in FATES}
    with contextlib.ExitStack() as stack:
        started = {fate: start(stack, fate) for fate in FATES}
        for turn in range(TURNS + 1):
            for fate, (daemon, process) in started.items():
                print(steps, file=process.stdin, flush=True)
                results[fate].append([float(n) for n in process.stdout.readline().split()])
                if turn == 0 and FATES[fate]:
                    daemon.send_signal(FATES[fate])
    well = sum(seconds for seconds, _ in results["well"][1:])
    print(f"{TURNS * steps:,} steps of {well / TURNS / steps * 1e6:.0f} us")
    print("daemon     time   MiB gained, half-way and at the end")
    for fate, (first, *rest) in results.items():
        ratio = sum(seconds for seconds, _ in rest) / well
        middle, end = (rest[turn][1] - first[1] for turn in (TURNS // 2, -1))
        print(f"{fate:8}{ratio:6.2f}x{middle:6.0f}{end:6.0f}")


if __name__ == "__main__":
    job() if sys.argv[1:] == ["job"] else compare(int(sys.argv[1]) if sys.argv[1:] else 5000)
