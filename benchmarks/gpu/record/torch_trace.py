"""Record a torch.profiler trace, with shapes, of one eager step or one CUDA graph replay."""

import argparse
from pathlib import Path

from tiny_model import MODES, build_step
from torch.profiler import ProfilerActivity, profile, schedule


def record(out: Path, mode: str) -> None:
    step = build_step(mode)
    path = out / f"trace_{mode}.json"
    with profile(
        activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA],
        schedule=schedule(wait=1, warmup=1, active=1, repeat=1),
        on_trace_ready=lambda finished: finished.export_chrome_trace(str(path)),
        record_shapes=True,
    ) as profiler:
        for _ in range(3):
            step()
            profiler.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("mode", choices=MODES)
    args = parser.parse_args()
    record(args.out, args.mode)
