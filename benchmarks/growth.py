"""How often the early warning is right, on random variations of the jobs in tests/jobs/growing.py.

A healthy job trains a small transformer for 500 steps in float16, with a warm-up and a loss scaler.
Any warning is false. A growing job is a steady one in bfloat16, in which a module's output or a
weight starts to grow by a few percent a step. It stops at 19-fold, and its warning is right if it
names that layer. The detector's thresholds were chosen on other seeds, and on other models too.

    python benchmarks/growth.py [--jobs 20] [--seed 1]
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

from step import daemon

JOB = Path(__file__).parents[1] / "tests" / "jobs" / "growing.py"
RATES = {"AdamW": (3e-4, 1e-3, 3e-3), "RMSprop": (3e-4, 1e-3), "SGD": (0.01, 0.03, 0.1)}
LAYERS = {"module": "blocks.1.gain", "output": "blocks.1.up", "weight": "blocks.1.qkv"}


def healthy(chance):
    init = chance.choice(["default", "small", "zero"])
    optimizer = chance.choice(list(RATES))
    rate, warm_up = chance.choice(RATES[optimizer]), chance.randint(20, 200)
    return ["healthy", init, optimizer, rate, warm_up, chance.choice([0, 0.2, 0.5])], None


def growing(chance):
    what = chance.choice(list(LAYERS))
    return ["grows", what, round(chance.uniform(2, 6), 1), chance.randint(40, 200)], LAYERS[what]


def warning_of(arguments, endpoint, url):
    job_id = "-".join(map(str, arguments))
    run = [sys.executable, "-m", "finitewatch", "run", "--to", endpoint, "--job-id", job_id]
    command = [*run, "--", sys.executable, JOB, *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with urlopen(f"{url}/api/v1/jobs/{job_id}/incidents") as reply:
        return json.load(reply)["training"]["growth"]


def measure(jobs, chance):
    with daemon() as (endpoint, url):
        for kind in (healthy, growing):
            right = 0
            for _ in range(jobs):
                arguments, layer = kind(chance)
                arguments.append(chance.randrange(1 << 30))
                warning = warning_of(arguments, endpoint, url)
                if warning is None if layer is None else warning and warning["module"] == layer:
                    right += 1
                else:
                    print("wrong:", *arguments, warning, flush=True)
            print(f"{kind.__name__}: right in {right} of {jobs} jobs", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=20, help="of each kind")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    measure(options.jobs, random.Random(options.seed))
