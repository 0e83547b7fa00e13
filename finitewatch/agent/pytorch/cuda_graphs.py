"""Watches inside `torch.cuda.graph`.

A capture runs the job's Python code once, and the census kernels launched then become part of the
graph. A replay runs no Python code. So the watcher's events are recorded during the capture, and
are passed to `TrainingLoop` after each replay, with that replay's counts.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.census.slots import GraphBlock
from finitewatch.agent.kernels.profiler_scheduler import ProfilerScheduler
from finitewatch.agent.pytorch.final_outputs import FinalOutputs
from finitewatch.agent.pytorch.guard import Guard
from finitewatch.agent.pytorch.loop import TrainingLoop
from finitewatch.agent.pytorch.passes import PassTracker
from finitewatch.agent.pytorch.position import JobPosition
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import Pass, Probe, ProbeKind


class _BackwardEnded(NamedTuple):
    pass


class _Stepped(NamedTuple):
    optimizer: Any


class GraphRecording(PassTracker):
    """Records the events in place of `TrainingLoop` while a CUDA graph is captured."""

    def __init__(self, prober: Prober) -> None:
        super().__init__(prober)
        self.events: list[Pass | Probe | _BackwardEnded | _Stepped] = []
        self.block: GraphBlock | None = None
        self._first_order = self._last_order = prober.order
        prober.clear_triggers()
        prober.readings.begin_graph()
        prober.record = self.events.append

    def finish(self) -> None:
        self._prober.record, self._last_order = None, self._prober.order
        self._prober.clear_triggers()
        block = self._prober.readings.end_graph()
        self.block = block if self.events else None

    def begin_pass(self, *, in_training_mode: bool = False) -> None:
        new = Pass(len(self.events), self._prober.order, in_training_mode=in_training_mode)
        self.events.append(self.turns.add(new))

    def end_forward(self) -> None:
        """A replay's loss cannot be looked for in the job's variables."""

    def before_loss(self) -> None:
        """`after_replay` reports the loss."""

    def end_backward(self) -> None:
        self.turns.note_backward()
        self.events.append(_BackwardEnded())

    def note_step(self, optimizer: Any, *, has_updated: bool) -> None:
        self.events.append(_Stepped(optimizer))

    def close_if_all_have_stepped(self) -> None:
        """A capture runs no kernels, so it is not a step."""

    def before_replay(self, loop: TrainingLoop) -> None:
        """The previous turn may end here, so read its weights before the replay changes them."""
        if isinstance(first := self.events[0], Pass):
            loop.begin_pass(in_training_mode=first.in_training_mode)

    def after_replay(
        self, loop: TrainingLoop, stepped: Callable[[Any], None], *, is_outermost: bool
    ) -> None:
        assert self.block is not None
        readings = self._prober.readings.after_replay(self.block)
        shift = self._prober.order - self._first_order
        self._prober.order += self._last_order - self._first_order
        loop.current.replayed.append(readings)
        for index, event in enumerate(self.events):
            if isinstance(event, Probe):
                if (reading := readings.get(event.reading)) is not None:  # None for a CPU tensor
                    loop.current.has_loss |= event.kind is ProbeKind.LOSS
                    self._prober.add(_of_replay(event, reading, shift), loop.current)
            elif isinstance(event, _BackwardEnded):
                loop.end_backward()
            elif isinstance(event, _Stepped):
                stepped(event.optimizer)
            elif is_outermost:
                if index:
                    loop.begin_pass(in_training_mode=event.in_training_mode, index=index)
                new = loop.current
                new.graph, new.is_reached = event.graph, event.is_reached
                new.reruns, new.unread = dict(event.reruns), event.unread
                new.recorded = list(event.recorded)
        loop.report(is_between_passes=is_outermost)


class CudaGraphEvents:
    """The watcher's events for `torch.cuda.CUDAGraph`."""

    def __init__(
        self,
        *,
        job: JobPosition,
        prober: Prober,
        guard: Guard,
        profiler: ProfilerScheduler,
        outputs: FinalOutputs,
        stepped: Callable[[Any], None],
        note_doubt: Callable[[str], None],
        is_in_compiled_code: Callable[[], bool],
    ) -> None:
        self._job, self._prober, self._guard, self._profiler = job, prober, guard, profiler
        self._outputs, self._stepped, self._note_doubt = outputs, stepped, note_doubt
        self._is_in_compiled_code = is_in_compiled_code
        self._recordings: weakref.WeakKeyDictionary[Any, GraphRecording] = (
            weakref.WeakKeyDictionary()
        )

    def begin_capture(self) -> None:
        job = self._job
        if job.is_in_step and not job.is_recording:
            self._profiler.close()
            self._outputs.read()
            job.loop.report(is_between_passes=False)  # the warm-up decides what to read
            job.passes, self._guard.is_recording_graph = GraphRecording(self._prober), True
            job.passes.was_last_updated = job.loop.was_last_updated

    def before_end(self) -> None:
        if self._job.is_in_step:
            self._outputs.read()

    def end_capture(self, graph: Any) -> None:
        """`graph` is None if the capture has failed."""
        job = self._job
        if job.is_in_step and isinstance(recording := job.passes, GraphRecording):
            job.passes, self._guard.is_recording_graph = job.loop, False
            recording.finish()
            if graph is not None:
                self._recordings[graph] = recording
            if self._prober.readings.is_graph_partial:
                self._note_doubt(blind_spots.GRAPH_PARTIAL)

    def before_replay(self, graph: Any) -> GraphRecording | None:
        job = self._job
        if not job.is_in_step or job.is_recording:
            return None
        if (recording := self._recordings.get(graph)) is None:
            if not (self._is_in_compiled_code() or job.is_in_backward):
                self._note_doubt(blind_spots.GRAPH_UNSEEN)
            return None
        if not recording.events:  # such as the graphs of mode="reduce-overhead"
            return None
        self._outputs.read()
        if job.is_outermost:
            recording.before_replay(job.loop)
        return recording

    def after_replay(self, recording: GraphRecording) -> None:
        recording.after_replay(self._job.loop, self._stepped, is_outermost=self._job.is_outermost)


def _of_replay(probe: Probe, reading: Reading, shift: int) -> Probe:
    """Copies a recorded probe with a replay's reading. The subject stays the recorded one."""
    return Probe(
        *(probe.kind, probe.phase, probe.layer, probe.label, probe.subject),
        reading=reading,
        elements=probe.elements,
        order=probe.order + shift,
        is_conditional=probe.is_conditional,
        graph_result=probe.graph_result,
        doubt=probe.doubt,
    )
