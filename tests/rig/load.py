"""Several clients that send numbered records, and the audit of what became of them."""

import json
import math
import threading
from itertools import cycle

from finitewatch import Client
from tests.rig.commands import invoke
from tests.rig.waiting import eventually

ROWS = 10  # in a batch, of which the first is NaN


def rows_of(daemon, sql):
    answer = invoke("query", "--url", daemon.url, "--format", "json", sql)
    assert (answer.exit_code, answer.stderr) == (0, "")
    return json.loads(answer.stdout)["rows"]


def select(daemon, sql):
    return [tuple(row.values()) for row in rows_of(daemon, sql)]


def batch(first):
    serials = list(range(first, first + ROWS))
    return {"kernel": "k", "serial": serials, "flops": [math.nan, *serials[1:]]}


class Load:
    def __init__(self, *endpoints, clients=3, jobs=2):
        self._stop = threading.Event()
        self._sent = dict.fromkeys(range(clients), 0)
        self._clients = [
            Client(endpoint, job_id=f"job{rank % jobs}", rank=rank, block=True)
            for rank, endpoint in zip(self._sent, cycle(endpoints))
        ]
        self._threads = [
            threading.Thread(target=self._send, args=[rank], daemon=True) for rank in self._sent
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failure, *_):
        self._stop.set()
        try:
            for thread, client in zip(self._threads, self._clients, strict=True):
                thread.join(60)
                assert failure or client.flush(90)
            assert failure or self.acknowledged == list(self._sent.values())
        finally:
            for client in self._clients:
                client.close()

    @property
    def acknowledged(self):
        return [client.stats.acknowledged for client in self._clients]

    def flows(self):
        """Waits until a client has had another acknowledgement."""
        before = self.acknowledged
        eventually(lambda: self.acknowledged != before, 60)

    def audit(self, daemon, besides=0):
        """History holds each record once and nothing else, the counts agree, and more flows."""
        sql = (
            "SELECT rank, count(*), count(DISTINCT serial), min(serial), max(serial) "
            "FROM records GROUP BY rank ORDER BY rank"
        )
        assert select(daemon, sql) == [(r, n, n, 0, n - 1) for r, n in self._sent.items()]
        total = sum(self._sent.values())
        sql = "SELECT serial % 10, count(*) FROM quarantine LEFT JOIN records USING (record_id)"
        assert select(daemon, f"{sql} GROUP BY 1") == [(0, total // ROWS)]
        scraped = daemon.metrics()
        outcomes = {name: n for name, n in scraped.by("records_total", "outcome").items() if n}
        assert outcomes == {"processed": total + besides}
        assert scraped.total("kernel_records_total") == total
        assert scraped.total("invalid_values_total") == total // ROWS
        flops = sum(serial for n in self._sent.values() for serial in range(n) if serial % ROWS)
        assert scraped.total("kernel_flops_total") == flops
        with Client(daemon.endpoint, job_id="fresh") as client:
            client.send({"kernel": "new"})
            assert client.flush(30)
        assert select(daemon, "SELECT kernel FROM records WHERE job_id = 'fresh'") == [("new",)]

    def _send(self, rank):
        while not self._stop.wait(0.01):
            assert self._clients[rank].send(batch(self._sent[rank]))
            self._sent[rank] += ROWS
