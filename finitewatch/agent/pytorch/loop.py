"""Follows the training loop: begins passes, closes turns, and sends each when its counts are in."""

import time
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from finitewatch.agent.kernels.profiler_scheduler import ProfilerScheduler
from finitewatch.agent.pytorch import frames
from finitewatch.agent.pytorch.passes import PassTracker
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.reporter import Reporter
from finitewatch.agent.pytorch.weights import WeightProbes
from finitewatch.agent.steps.probes import Pass, ProbeKind
from finitewatch.agent.steps.step_records import Row, StepRecordBuilder
from finitewatch.agent.steps.turns import MAX_PASSES, Turn

_EVALUATION_SECONDS = 1.0
_EVALUATION_PASSES = 256
_MAX_LOSS_SEARCHES = 64  # in one turn, which may call a recurrent cell thousands of times
_DRAIN_POLLS = 2000  # a millisecond apart


class TrainingLoop(PassTracker):
    def __init__(
        self,
        *,
        prober: Prober,
        weights: WeightProbes,
        record_builder: StepRecordBuilder,
        profiler: ProfilerScheduler,
        reporter: Reporter,
        optimizers: Callable[[], list[Any]],
        knows_all_optimizers: bool,
        on_close: Callable[[], None],
        on_inferred_loss: Callable[[], None],
        send: Callable[[Turn, list[Row]], None],
    ) -> None:
        super().__init__(prober)
        self._weights, self._record_builder = weights, record_builder
        self._profiler, self._reporter = profiler, reporter
        self._optimizers, self._knows_all_optimizers = optimizers, knows_all_optimizers
        self._on_close, self._on_inferred_loss, self._send = on_close, on_inferred_loss, send
        self.doubt: str | None = None  # why any origin is uncertain
        self._closed: deque[Turn] = deque()
        self._closed_at = self._flushed_at = time.monotonic()
        self._stepped: set[int] = set()  # optimizers, in this turn
        self._was_updated = self._is_held = False
        self._frames: list[FrameType] = []  # the latest pass's frames, which may hold its loss
        self._frames_since = self._loss_searches = 0

    @property
    def may_have_optimizer(self) -> bool:
        return not self._knows_all_optimizers or bool(self._optimizers())

    def begin_pass(self, *, in_training_mode: bool = False, index: int = 0) -> None:
        """`index` distinguishes the passes inside one CUDA graph replay, which share a site."""
        turns, site = self.turns, frames.site_of(frames.job_frames()) + index
        self._reporter.follow_rank()
        if turns.recurs(site) and not self._is_held:
            is_full = len(turns.passes) >= MAX_PASSES and not self._optimizers()
            if turns.has_backward and (is_full or self._has_used_gradients(or_weights=True)):
                self._close(len(turns.passes))
            else:
                self._search_for_loss()
                self._close_skipped_turns()
                self._close_evaluation()
        if self._prober.has_copy:
            self.report()
        self._prober.clear_triggers()
        is_training = turns.begins_training(site) or (in_training_mode and bool(self._stepped))
        if torch.is_grad_enabled() if is_training else not turns.step:
            prober = self._prober
            self._profiler.at_pass(
                is_training=is_training, probes=prober.order, devices=prober.readings.devices
            )
        last = turns.passes[-1] if turns.passes else None
        follows = bool(last and (last.graph or last.follows_a_model) and not last.has_backward)
        new = turns.add(
            Pass(
                site, self._prober.order, in_training_mode=in_training_mode, follows_a_model=follows
            )
        )
        for optimizer in self._optimizers():
            self._weights.add_optimizer(optimizer)
        if self._weights.has_new:
            self._weights.check_new(self._prober, new)
        if not self._frames:
            self._frames_since = torch.autograd._get_sequence_nr()

    def end_forward(self) -> None:
        self._profiler.after_forward()
        if self.current.graph and self.current.in_training_mode:
            self._frames = frames.job_frames()
        # A good time for host work: the GPU is busy, even in a job that synchronises every step.
        self.report(is_between_passes=False)

    def before_loss(self) -> None:
        turns, self._frames = self.turns, []
        may_close = turns.has_backward and not self._is_held
        if may_close and self._has_used_gradients(or_weights=False):
            self._close(turns.before_new_micro_batch())
        # If no module was seen, as in a compiled step, each backward pass begins a micro-batch.
        if not any(each.graph for each in turns.passes):
            self.begin_pass()

    def end_backward(self) -> None:
        self._weights.forget_checks()
        self.turns.note_backward()
        if not self._optimizers():
            self._profiler.close()
        if not self._is_held:
            self._close_skipped_turns()

    def hold_turn(self, is_held: bool) -> None:
        """While the turn is held open, as by a pipeline schedule, no new pass ends it."""
        if is_held:
            self.begin_pass()
        self._is_held = is_held

    def note_step(self, optimizer: Any, *, has_updated: bool) -> None:
        self._was_updated |= has_updated
        self._stepped.add(id(optimizer))
        self._profiler.close()

    def close_if_all_have_stepped(self) -> None:
        waiting = any(id(optimizer) not in self._stepped for optimizer in self._optimizers())
        if self._stepped and not (waiting or self.awaits_scaler):
            if self.turns.is_training:
                self._close(len(self.turns.passes))
            else:
                self._stepped.clear()

    def set_step(self, step: int) -> None:
        turns = self.turns
        is_next = turns.step_source == "job" and turns.is_training and step != turns.step
        if is_next or (turns.has_backward and self._has_used_gradients(or_weights=True)):
            self._search_for_loss()
            self._close(len(turns.passes))
        turns.step, turns.step_source = step, "job"

    def report(self, *, is_between_passes: bool = True) -> None:
        self._prober.poll(is_between_passes=is_between_passes)
        while self._closed and not any(each.pending_probes for each in self._closed[0].passes):
            self._send_next()

    def drain(self) -> None:
        self._profiler.close(for_good=True)
        self._search_for_loss()
        self._close_skipped_turns(is_final=True)
        self._close(len(self.turns.passes), is_last=True)
        self._prober.seal()
        for _ in range(_DRAIN_POLLS):  # not a deadline, since one poll may run a long rerun
            if not self._closed:
                break
            time.sleep(0.001)
            self.report()

    def abandon(self) -> None:
        """Sends the counts that have arrived, without touching a device that may have failed."""
        turns, self._frames = self.turns, []
        if passes := turns.take(len(turns.passes)):
            self._closed.append(Turn(passes, turns.step, turns.step_source, is_last=True))
        while self._closed:
            self._send_next()

    def _send_next(self) -> None:
        turn = self._closed.popleft()
        self._send(turn, self._record_builder.records(turn))

    def _has_used_gradients(self, *, or_weights: bool) -> bool:
        if self._stepped or (or_weights and not self.may_have_optimizer):
            return True
        was_used = self._weights.were_gradients_used(or_weights_changed=or_weights)
        return was_used and not frames.is_in_optimizer_step()  # one L-BFGS step has many passes

    def _search_for_loss(self) -> None:
        held, self._frames = self._frames, []
        if held and self._loss_searches < _MAX_LOSS_SEARCHES:
            self._loss_searches += 1
            if losses := frames.losses_in(held, self._frames_since):
                self.current.has_loss = True
                self.take(ProbeKind.INFERRED_LOSS, "loss", "loss", losses)
                self._on_inferred_loss()
            self._weights.check_buffers(self._prober, self.current)

    def _close_skipped_turns(self, *, is_final: bool = False) -> None:
        while count := self.turns.skipped_turn(is_final=is_final):
            self._close(count)

    def _close_evaluation(self) -> None:
        turns, now = self.turns, time.monotonic()
        is_due = now - self._flushed_at >= _EVALUATION_SECONDS
        if is_due or not len(turns.passes) % _EVALUATION_PASSES:
            self._flushed_at = now
            if count := turns.evaluation_passes():
                passes = turns.take(count)
                self._closed.append(Turn(passes, turns.step, turns.step_source, is_evaluation=True))
            self._prober.seal()

    def _close(self, count: int, *, is_last: bool = False) -> None:
        if not count:
            return
        turns, was_updated = self.turns, False
        is_whole = count == len(turns.passes)
        if is_whole:
            # Outside `functional_call` a module holds weights that the job does not train.
            if not (is_last and self.current.is_functional):
                self._weights.check_rest(self._prober, self.current)
            self._profiler.at_turn()
            self._on_close()
            self._frames = []
        if is_whole or any(each.has_backward for each in turns.passes[:count]):
            was_updated, self._was_updated, self.awaits_scaler = self._was_updated, False, False
            self._stepped.clear()
            self.was_last_updated = was_updated
        now, self._loss_searches = time.monotonic(), 0
        seconds, self._closed_at = now - self._closed_at, now
        self._closed.append(
            Turn(
                *(turns.take(count), turns.step, turns.step_source, was_updated),
                is_last=is_last,
                seconds=seconds,
                profiled_seconds=self._profiler.take_seconds(),
                doubt=self.doubt,
            )
        )
        turns.step += 1
        self._prober.seal()
        self.report()
