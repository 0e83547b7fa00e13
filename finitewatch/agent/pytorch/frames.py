"""Inspects the job's stack frames, to find call sites and local variables."""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from finitewatch.agent.pytorch.nested import some_tensors_in
from finitewatch.agent.steps.frame_variables import variables_of

_DEPTH = 12
_OURS = str(Path(__file__).parents[1]) + "/"  # the `agent` package
_TORCH = str(Path(torch.__file__).parent) + "/"
_OPTIMIZER = str(Path(torch.optim.__file__).with_name("optimizer.py"))


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_of_job(file: str) -> bool:
    return not file.startswith((_OURS, _TORCH))


def find(file: str, function: str) -> FrameType | None:
    codes = ((frame, frame.f_code) for frame in _stack())
    return next(
        (f for f, code in codes if (code.co_filename, code.co_name) == (file, function)), None
    )


def job_frames(most: int = _DEPTH) -> list[FrameType]:
    """Innermost first."""
    frames = []
    for frame in _stack():
        if is_of_job(frame.f_code.co_filename):
            frames.append(frame)
            if len(frames) == most:
                break
    return frames


def site_of(frames: list[FrameType]) -> int:
    # Only the innermost `f_lasti` is stable: outer ones move when CPython specialises a call.
    lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
    return hash((*lines, frames[0].f_lasti if frames else 0))


def is_in_optimizer_step() -> bool:
    codes = (frame.f_code for frame in _stack())
    return any(code.co_name == "wrapper" and code.co_filename == _OPTIMIZER for code in codes)


def losses_in(frames: list[FrameType], since: int) -> list[torch.Tensor]:
    """The scalars in the frames' variables that were computed after autograd's node `since`.

    A loop that skips a bad batch, or raises on it, never passes its loss to `backward`.
    """
    found = {}
    for frame in frames:
        for value in variables_of(frame).values():
            if not issubclass(type(value), torch.Tensor | dict | list | tuple):
                continue
            for _, tensor in some_tensors_in(value, levels=1):
                node = tensor.grad_fn
                if node is not None and tensor.numel() == 1 and node._sequence_nr() >= since:
                    found[node._sequence_nr()] = tensor
    return [found[number] for number in sorted(found)]
