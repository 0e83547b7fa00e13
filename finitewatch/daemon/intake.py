"""The side of a daemon that takes records in, up to the journal."""

import time
from contextlib import ExitStack

from finitewatch.collector.backlog import Backlog
from finitewatch.collector.collector import Collector, Stages
from finitewatch.daemon.addresses import open_gate
from finitewatch.daemon.settings import Settings
from finitewatch.exporters.prometheus.health import Health
from finitewatch.journal.entry import JournalWriter


class Intake:
    def __init__(
        self,
        settings: Settings,
        journal: JournalWriter,
        stages: Stages,
        health: Health,
        resources: ExitStack,
    ) -> None:
        self._backlog = health.backlog = Backlog(settings.config.journal.max_lag_bytes)
        self._gate = open_gate(settings.config.listen, settings.keys, health.denials)
        resources.callback(self._gate.close)
        self.endpoint = self._gate.endpoint
        self.collector = Collector(self._gate, self._backlog, journal, stages, time.time_ns)

    def apply(self, settings: Settings) -> None:
        self._gate.keys = settings.keys
        self._backlog.max_bytes = settings.config.journal.max_lag_bytes
