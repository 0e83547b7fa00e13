"""The part of a daemon that writes the journal: the listener, the backlog and the collector."""

import time
from contextlib import ExitStack

from finitewatch.collector.backlog import Backlog
from finitewatch.collector.collector import Collector, Stages
from finitewatch.daemon.addresses import open_listener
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
        self._listener = open_listener(settings.config.listen, settings.keys, health.denials)
        resources.callback(self._listener.close)
        self.endpoint = self._listener.endpoint
        self.collector = Collector(self._listener, self._backlog, journal, stages, time.time_ns)

    def apply(self, settings: Settings) -> None:
        self._listener.keys = settings.keys
        self._backlog.max_bytes = settings.config.journal.max_lag_bytes
