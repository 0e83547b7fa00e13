"""A cluster's worker: takes its share of the partitions, works on each, and hands them over."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from starlette.types import ASGIApp

from finitewatch.daemon.cluster.leases import Claim, Hold, Leases, View
from finitewatch.daemon.cluster.pointer import ClaimPointer
from finitewatch.daemon.cluster.routes import partition_app
from finitewatch.daemon.processing import Processing
from finitewatch.daemon.settings import Settings
from finitewatch.daemon.threads import ThreadGroup
from finitewatch.exporters.api.job_routes import JobRoutes
from finitewatch.exporters.prometheus.exporter import Exporter
from finitewatch.exporters.prometheus.families import Family
from finitewatch.exporters.prometheus.health import readiness
from finitewatch.history.partitions import first_record, folder_of
from finitewatch.history.store import Store
from finitewatch.journal.jetstream.layout import Layout
from finitewatch.journal.jetstream.link import LeaseLostError, Link, LinkError
from finitewatch.journal.jetstream.reader import StreamReader
from finitewatch.reports.roofline.drawing_process import DrawingProcess
from finitewatch.storage import StoreError

_log = logging.getLogger(__name__)

_HAND_OVER_SECONDS = 20.0


class _Partition:
    def __init__(
        self,
        hold: Hold,
        reader: StreamReader,
        settings: Settings,
        painter: DrawingProcess,
        on_failure: Callable[[str], None],
    ) -> None:
        self.hold, root = hold, settings.config.data_dir
        folder = folder_of(root, hold.partition)
        with ExitStack() as resources:
            resources.callback(reader.close)
            pointer = ClaimPointer(hold, folder, reader)
            store = Store(folder, pointer, first_record(hold.partition))
            reader.release(store.manifest.position)  # the last holder may have died before it did
            processing = Processing(
                reader, store, settings, painter, resources, holds_folder=lambda: not hold.loss
            )
            self._resources = resources.pop_all()
        self.worker, self.board = processing.worker, processing.board
        self.exporter = Exporter(self.board, store)
        self.app = partition_app(JobRoutes(self.board, root, painter))
        self._crew = ThreadGroup(on_failure)
        processing.join(self._crew, drain_seconds=0)  # the next holder does the rest
        self._crew.start()

    def close(self) -> None:
        has_stopped = self._crew.stop(_HAND_OVER_SECONDS)
        self.hold.give_up()
        if has_stopped:
            self._resources.close()


class Partitions:
    def __init__(
        self,
        link: Link,
        layout: Layout,
        leases: Leases,
        settings: Settings,
        resources: ExitStack,
        on_failure: Callable[[str], None],
    ) -> None:
        self._link, self._layout, self._leases = link, layout, leases
        self._settings, self._on_failure = settings.for_a_partition(), on_failure
        self._painter = resources.enter_context(closing(DrawingProcess()))
        self._held: dict[int, _Partition] = {}  # replaced whole, for the threads that read it
        self._applying = threading.Lock()
        self._pause = min(1.0, leases.seconds / 5)
        self._fault: str | None = None
        self._looped_at = self._viewed_at = self._renewed_at = self._renewed_since = (
            time.monotonic()
        )
        leases.renew()
        self.claims = leases.view().claims

    @property
    def alive_at(self) -> float:
        return min([self._looped_at, *(each.worker.alive_at for each in self._held.values())])

    @property
    def why_not_ready(self) -> str | None:
        faults = (each.board.why_not_ready for each in self._held.values())
        return self.own_fault or next(filter(None, faults), None)

    @property
    def own_fault(self) -> str | None:
        return "JetStream does not answer" if self._is_cut_off else self._fault

    @property
    def _is_cut_off(self) -> bool:
        """Its lease has run out, or did and it has not yet looked at what it still holds."""
        has_run_out = time.monotonic() - self._renewed_at > self._leases.seconds
        return has_run_out or self._viewed_at < self._renewed_since

    def app_of(self, partition: int) -> ASGIApp | None:
        held = self._held.get(partition)
        return held.app if held and not (held.hold.loss or self._is_cut_off) else None

    def collect(self) -> Iterator[Family]:
        """Each sample with its partition, whose counts move with it from worker to worker."""
        for number, each in sorted(self._held.items()):
            if self.app_of(number):
                # In a replay its counters are behind, which Prometheus would take for resets.
                is_behind = each.board.is_replaying
                for family in [readiness("replay")] if is_behind else each.exporter.collect():
                    yield family.with_label("partition", str(number))

    def apply(self, settings: Settings) -> None:
        with self._applying:
            self._settings = settings.for_a_partition()
            for each in self._held.values():
                each.worker.settings = self._settings

    def keep_lease(self, stop: threading.Event) -> None:
        """Apart from `run`, which may wait for a large commit."""
        while not stop.wait(self._pause):
            with suppress(LinkError):
                self._leases.renew()
                if (now := time.monotonic()) - self._renewed_at > self._leases.seconds:
                    self._renewed_since = now
                self._renewed_at = now
        self._leases.leave()

    def run(self, stop: threading.Event) -> None:
        try:
            while True:
                self._looped_at = time.monotonic()
                with suppress(LinkError):
                    self._balance(self._leases.view())
                self._drop([n for n, each in self._held.items() if each.hold.loss])
                if stop.wait(self._pause):
                    return
        finally:
            self._drop(list(self._held))

    def _balance(self, view: View) -> None:
        me = self._leases.worker
        for number, each in self._held.items():
            each.hold.compare(view.claims[number])
        self.claims, self._viewed_at = view.claims, self._looped_at
        if me not in view.workers or any(each.hold.loss for each in self._held.values()):
            return
        share = view.share_of(me)
        strays = [n for n, c in enumerate(view.claims) if c.holder == me and n not in self._held]
        self._drop(sorted(self._held)[share:])
        # After an outage every lease has run out, so the others get time to renew theirs.
        is_settled = self._renewed_at - self._renewed_since > self._leases.seconds / 2
        fault = None
        for number, claim in enumerate(view.claims):
            self._looped_at = time.monotonic()  # without NATS, each swap waits for a whole lease
            is_free = claim.holder in (None, me) or (
                is_settled and claim.holder not in view.workers
            )
            if is_free and number not in self._held and len(self._held) < share:
                fault = self._take(number, claim) or fault
            elif number in strays:  # no other takes it while this worker has a lease
                with suppress(LeaseLostError):
                    self._leases.swap(number, claim, replace(claim, holder=None))
        if fault and fault != self._fault:
            _log.error("%s", fault)
        self._fault = fault

    def _take(self, number: int, found: Claim) -> str | None:
        """Why it cannot be opened. To die of that would kill each worker in turn."""
        try:
            hold = Hold(self._leases, number, found)
        except LeaseLostError:  # another was quicker
            return None

        def on_failure(thread: str) -> None:
            if not self._has_lost(hold):
                self._on_failure(f"{thread} (partition {number})")

        with self._applying:
            settings = self._settings
            try:
                folder = settings.config.data_dir
                reader = StreamReader(self._link, self._layout.stream(number), folder)
                partition = _Partition(hold, reader, settings, self._painter, on_failure)
            except Exception as error:
                is_lost = self._has_lost(hold)
                hold.give_up()
                if not (is_lost or isinstance(error, OSError | LinkError | StoreError)):
                    raise
                return f"cannot open partition {number}: {error}"
            self._held = self._held | {number: partition}
        _log.info("took partition %d", number)
        return None

    def _has_lost(self, hold: Hold) -> bool:
        """While an error is handled. The next holder may have removed a file that we were at."""
        if isinstance(error := sys.exception(), LeaseLostError):
            hold.loss = str(error)
        with suppress(LinkError):
            hold.compare(self._leases.claim(hold.partition))
        return hold.loss is not None

    def _drop(self, numbers: list[int]) -> None:
        if not numbers:
            return
        dropped = [self._held[number] for number in numbers]
        self._held = {n: each for n, each in self._held.items() if n not in numbers}
        for number, each in zip(numbers, dropped, strict=True):
            if each.hold.loss:
                _log.warning("lost partition %d: %s", number, each.hold.loss)
            else:
                _log.info("handing over partition %d", number)
        with ThreadPoolExecutor(len(dropped)) as pool:
            list(pool.map(_Partition.close, dropped))
