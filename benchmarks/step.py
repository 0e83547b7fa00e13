"""What watching costs a training step, beside `detect_anomaly` and plain hooks.

A round starts the same job twice, as fresh processes: plain, and in one of the ways. The two take
turns in random order, a few steps at a time, so that a machine whose speed drifts slows both alike.
A way's figure is its wall time over the plain job's, for all steps after the warm-up. The
interval holds 95% of that ratio when the rounds, and the pairs of turns in each, are resampled.

Both jobs keep the memory that they free, as PyTorch does on a GPU. By default glibc returns large
blocks at random times, and their page faults make a step slower, by an amount that varies by more
than the cost to be measured.

The daemon is a real one on this machine. The profiler's windows go by the clock, so a job that
runs half of the time pays for twice its share of them.

    python benchmarks/step.py [--device cuda] [--size 1b] [--modes eager] [--ways run hooks]
"""

import argparse
import contextlib
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

WAYS = ("run", "no_profile", "capture", "hooks", "detect_anomaly", "deep")
MODES = ("eager", "compiled", "blocks", "reduce_overhead", "graphed", "fsdp2")
OTHER_JOBS = dict.fromkeys(("decode", "decode_inference_mode"), "decode_job.py")
OTHER_JOBS |= dict.fromkeys(("jax", "jax_donated"), "jax_job.py")
KEEP_MEMORY = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"}
WARM_STEPS = 12  # enough for the first profiler window, which also loads the profiler
FAILURES = "is off|cannot|not watched|plain PyTorch|Traceback"


@contextlib.contextmanager
def daemon():
    """Yields its endpoint and its URL."""
    with tempfile.TemporaryDirectory() as folder:
        addresses = ["--listen", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0"]
        command = [sys.executable, "-m", "finitewatch", "serve", "--data-dir", folder, *addresses]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield re.search(r"on (\S+), serving (\S+),", process.stderr.readline()).groups()
            finally:
                process.terminate()


def start(way, mode, options, endpoint, folder, log):
    flags = {
        "run": [],
        "no_profile": ["--no-profile"],
        "capture": ["--no-profile", "--capture", folder],
        "deep": ["--deep"],
    }
    script = Path(__file__).with_name(OTHER_JOBS.get(mode, "step_job.py"))
    command = [sys.executable, script, options.device]
    if way in flags:
        run = [sys.executable, "-m", "finitewatch", "run", "--to", endpoint]
        command = [*run, *flags[way], "--", *command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    command += [options.size, mode, way]
    return subprocess.Popen(command, **pipes, text=True, env=os.environ | KEEP_MEMORY)


def ask(process, steps):
    print(steps, file=process.stdin, flush=True)


def answer(process):
    return [float(word) for word in process.stdout.readline().split()]


def one_round(way, mode, options, endpoint, chance):
    """Each pair of turns' seconds, the two jobs' peak GPU memory, and the number of parameters."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        where = endpoint, stack.enter_context(tempfile.TemporaryDirectory()), log
        jobs = [stack.enter_context(start(each, mode, options, *where)) for each in ("plain", way)]
        pairs, peaks = [], [0, 0]
        try:
            for job in jobs:
                ask(job, WARM_STEPS)
            for job in jobs:
                [parameters], _ = answer(job), answer(job)
            for _ in range(options.turns):
                pairs.append([0, 0])
                for index in chance.sample(range(2), 2):
                    ask(jobs[index], options.steps)
                    pairs[-1][index], peaks[index] = answer(jobs[index])
        finally:
            log.seek(0)
            if re.search(FAILURES, text := log.read()):
                sys.exit(text)
    return pairs, peaks, parameters


def ratio(rounds):
    plain, other = (sum(pair[index] for pairs in rounds for pair in pairs) for index in range(2))
    return other / plain


def interval(rounds, chance):
    def resampled(items):
        return chance.choices(items, k=len(items))

    ratios = sorted(ratio([resampled(pairs) for pairs in resampled(rounds)]) for _ in range(1000))
    return ratios[25], ratios[-26]


def compare(options):
    chance = random.Random(0)
    with daemon() as (endpoint, _):
        for mode in options.modes:
            for way in options.ways:
                results = [
                    one_round(way, mode, options, endpoint, chance) for _ in range(options.rounds)
                ]
                rounds, (_, peaks, parameters) = [each[0] for each in results], results[-1]
                plain = [pair[0] / options.steps for pairs in rounds for pair in pairs]
                low, high = interval(rounds, chance)
                print(
                    f"{parameters / 1e6:.1f}M on {options.device}, {mode}, {way}: "
                    f"{ratio(rounds):.3f}x ({low:.3f} to {high:.3f}) "
                    f"of {sum(plain) / len(plain) * 1e3:.1f} ms, {len(plain)} pairs"
                    + (f"; GPU memory {peaks[1] / peaks[0]:.3f}x" if peaks[0] else ""),
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", choices=["small", "125m", "1b"], default="small")
    parser.add_argument("--modes", nargs="+", choices=[*MODES, *OTHER_JOBS], default=MODES[:2])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS[:1])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--turns", type=int, default=100, help="of each job in a round")
    parser.add_argument("--steps", type=int, default=1, help="in a turn")
    compare(parser.parse_args())
