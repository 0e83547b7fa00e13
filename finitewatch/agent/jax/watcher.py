"""Follows the calls of a job's jitted functions, and groups them into turns.

A turn ends with the call that returns new weights. If the job updates its weights outside any
jitted function, the turn ends when a gradient function is next given other weights.
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from finitewatch.agent.exits import ExitHandler, is_from_signal_handler
from finitewatch.agent.jax.evidence import EvidenceBuilder, Measured
from finitewatch.agent.jax.leaves import leaves_of
from finitewatch.agent.jax.measure import Measurement, copies_of
from finitewatch.agent.jax.program import Layers, Program, Watched, classify
from finitewatch.agent.jax.turns import JaxTurns
from finitewatch.agent.options import Options
from finitewatch.agent.reporter import ProcessReporter
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import Pass

_log = logging.getLogger("finitewatch")

_MAX_PROGRAMS = 64  # of one function
_KEPT_BYTES = 256 << 20  # of a call's inputs, unless `--copy-limit` says otherwise
_MAX_WAITING = 2


class _Call(NamedTuple):
    program: Program
    inputs: list[Any] | str


class Watcher:
    """An error here turns watching off, and never reaches the job."""

    def __init__(self, options: Options) -> None:
        self._options, self._pid = options, os.getpid()
        self._limit = _KEPT_BYTES if options.copy_bytes is None else options.copy_bytes
        self._lock = threading.RLock()
        self._layers = Layers()
        self._evidence = EvidenceBuilder(self._layers)
        self._turns = JaxTurns(self._evidence.first_order)
        self._waiting: deque[Measured] = deque()
        self._reporter: ProcessReporter | None = None
        self._is_off = False
        self._holds_too_much = False

    def enter(
        self, jitted: Any, programs: dict[Any, Any], static: set[int | str], args: Any, kwargs: Any
    ) -> _Call | None:
        return self._guarded(self._enter, jitted, programs, static, args, kwargs)  # type: ignore[no-any-return]

    def leave(self, call: _Call, results: Any) -> None:
        self._guarded(self._leave, call, results)

    def set_step(self, step: int) -> None:
        self._guarded(self._turns.steps.state, step)

    def note_blind_spot(self, note: str) -> None:
        self._guarded(lambda: self._started().blind_spot(note))

    def _enter(
        self, jitted: Any, programs: dict[Any, Any], static: set[int | str], args: Any, kwargs: Any
    ) -> _Call | None:
        fixed: list[tuple[int | str, Any]] = [
            (at, each) for at, each in enumerate(args) if {at, at - len(args)} & static
        ]
        fixed += [(name, each) for name, each in kwargs.items() if name in static]
        dynamic = (
            tuple(each for at, each in enumerate(args) if not {at, at - len(args)} & static),
            {name: each for name, each in kwargs.items() if name not in static},
        )
        inputs, structure = jax.tree.flatten(dynamic)
        try:
            key = structure, tuple(fixed), tuple(map(_type_of, inputs))
            if key not in programs:
                if len(programs) >= _MAX_PROGRAMS:
                    del programs[next(iter(programs))]
                programs[key] = _program(jitted.trace(*args, **kwargs), dynamic)
        except Exception:  # the job's own call will raise the same error
            return None
        program = programs[key]
        if program.outputs == []:
            return None
        self._report(waits=self._holds_too_much)
        if program.weights and program.has_backward and not program.updates:
            self._check_weights(program, inputs)
        return _Call(program, self._kept(program, inputs))

    def _leave(self, call: _Call, results: Any) -> None:
        program, arrays = call.program, jax.tree.leaves(results)
        if program.outputs is None:
            classify(program, leaves_of(results), self._layers)
        if not program.outputs:
            return
        if not all(arrays[each.position].is_fully_addressable for each in program.outputs):
            program.outputs = []
            self._started().blind_spot(blind_spots.SEVERAL_PROCESSES)
            return
        self._started()
        into = self._turns.begin_pass(program)
        self._measure(program, into, program.outputs, arrays, call.inputs)
        self._turns.end_pass(program)

    def _check_weights(self, program: Program, inputs: list[Any]) -> None:
        weights = list(program.weights.values())
        if (last := self._turns.pass_before_update(inputs[weights[0].position])) is not None:
            self._measure(program, last, weights, inputs, blind_spots.UPDATE_UNSEEN)
            self._turns.close(was_updated=True)

    def _measure(
        self,
        program: Program,
        into: Pass,
        watched: list[Watched],
        arrays: Sequence[Any],
        inputs: Any,
    ) -> None:
        measurement = Measurement([arrays[each.position] for each in watched])
        into.pending_probes += 1
        self._waiting.append(Measured(program, into, watched, measurement, inputs))

    def _kept(self, program: Program, inputs: list[Any]) -> list[Any] | str:
        """The call deletes its donated inputs, so those are copied first."""
        kept = [each.copy() if isinstance(each, np.ndarray) else each for each in inputs]
        donated = [at for at in program.donated if isinstance(inputs[at], jax.Array)]
        if sum(inputs[at].nbytes for at in donated) > self._limit:
            return blind_spots.not_rerun("its donated arguments are larger than --copy-limit")
        copies = copies_of([inputs[at] for at in donated]) if donated else ()
        for at, copy in zip(donated, copies, strict=True):
            kept[at] = copy
        # Until the next call, the job itself has needed room for both the old and the new weights.
        self._holds_too_much = program.input_bytes > self._limit
        return kept

    def _report(self, *, waits: bool) -> None:
        waiting = self._waiting
        while waiting and (waits or len(waiting) > _MAX_WAITING or waiting[0].measurement.is_ready):
            self._evidence.add(measured := waiting.popleft())
            measured.into.pending_probes -= 1
        if self._reporter is not None:
            self._reporter.send_tensor_records(self._turns.finished_records())

    def _started(self) -> ProcessReporter:
        if self._reporter is None:
            group = (
                (jax.process_index(), jax.process_count())
                if jax.distributed.is_initialized()
                else None
            )
            self._reporter = ProcessReporter(self._options, group)
            ExitHandler(self._finish)
        return self._reporter

    def _finish(self, exit_code: int | None) -> None:
        def drain() -> None:
            self._turns.close(was_updated=False, is_last=True)
            self._report(waits=True)
            self._started().send_tensor_records(self._turns.builder.last_records())

        self._guarded(drain)
        self._is_off = True
        self._started().close(exit_code)

    def _guarded(self, method: Callable[..., Any], *args: Any) -> Any:
        if self._is_off or os.getpid() != self._pid:
            return None
        with self._lock:
            try:
                return method(*args)
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                self._is_off = True
                self._waiting.clear()
                _log.debug("finitewatch failed", exc_info=error)
                if self._reporter is None:
                    _log.warning("finitewatch cannot watch this process: %r", error)
                else:
                    self._reporter.blind_spot(f"watching is off after an error: {error!r:.300}")
                return None


def _type_of(value: Any) -> Any:
    return getattr(value, "aval", None) or (np.shape(value), getattr(value, "dtype", type(value)))


def _program(traced: Any, dynamic: Any) -> Program:
    donated = [at for at, each in enumerate(jax.tree.leaves(traced.args_info)) if each.donated]
    size = sum(getattr(each, "nbytes", 0) for each in jax.tree.leaves(dynamic))
    return Program(traced.fun_name, traced.jaxpr, leaves_of(dynamic), donated, size)
