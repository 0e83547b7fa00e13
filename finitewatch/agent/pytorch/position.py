"""The job's current thread, phase and module, which all of the watcher's events share."""

import threading

import torch

from finitewatch.agent.pytorch.calls import ModuleCalls
from finitewatch.agent.pytorch.loop import TrainingLoop
from finitewatch.agent.pytorch.passes import PassTracker
from finitewatch.agent.steps.probes import Layer


class JobPosition:
    def __init__(self, loop: TrainingLoop, calls: ModuleCalls) -> None:
        self._calls = calls
        self.loop = loop
        self.passes: PassTracker = loop  # a `GraphRecording` while a CUDA graph is captured
        self.thread = threading.get_ident()  # of the training loop
        self.is_in_backward = self.has_trained = False
        self.is_paused = False  # while a pipeline runs the model on dummy values
        self.loop_modules: set[Layer] = set()  # modules whose `forward` holds the training loop

    @property
    def is_on_own_thread(self) -> bool:
        return threading.get_ident() == self.thread

    @property
    def is_in_step(self) -> bool:
        """On the loop's thread, or in a backward pass, which runs on a thread per GPU."""
        return self.is_on_own_thread or self.is_in_backward

    @property
    def is_outermost(self) -> bool:
        return not (self._calls.stack or self.is_in_backward)

    @property
    def is_recording(self) -> bool:
        return self.passes is not self.loop

    def place(self) -> tuple[str, Layer | None]:
        """The phase and the module."""
        turns, stack = self.passes.turns, self._calls.stack
        if stack:
            return stack[-1].phase, stack[-1].layer
        if self.is_in_backward or (turns.passes and turns.passes[-1].has_backward):
            return "backward", None
        return "loss" if turns.is_training else "input", None


def is_in_autograd() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
