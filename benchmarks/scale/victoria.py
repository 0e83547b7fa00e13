"""VictoriaMetrics' import of each record's 20 results, as CSV with a line for each record.

That is different work: it is handed the results, with NaN for an invalid one. It indexes and stores
them, and syncs nothing before it answers. Every series exists before the clock starts, and only the
server's CPU counts.
"""

import contextlib
import io
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import polars as pl

from benchmarks.scale.daemon import DIRECT, parse_series, total
from benchmarks.scale.load import FORMULAS, Batch, check, job_id
from benchmarks.scale.processes import cpu_seconds
from finitewatch.protocol.batches import decode_batch

PROGRAM = "victoria-metrics"
_FORMAT = ",".join(
    ["1:label:job", "2:label:kernel", "3:time:unix_ms"]
    + [f"{number}:metric:{each.name}" for number, each in enumerate(FORMULAS, 4)]
)
_FLUSH_SECONDS = 2  # until it has taken up the rows that it has answered for


def victoria_rate(batches: list[Batch]) -> float:
    results = [_results(index, batch) for index, batch in enumerate(batches)]
    records = sum(frame.height for frame in results)
    first_ms, seconds = int(time.time() * 1000) - 2 * records, 0.0
    with _serving() as (pid, url):
        for _ in ("make the series", "measure"):
            before = cpu_seconds(pid)
            for frame in results:
                times = pl.Series("at", np.arange(first_ms, first_ms := first_ms + frame.height))
                frame.clone().insert_column(2, times).write_csv(
                    body := io.BytesIO(), include_header=False, null_value="nan"
                )
                DIRECT.open(f"{url}/api/v1/import/csv?format={_FORMAT}", body.getvalue()).close()
            time.sleep(_FLUSH_SECONDS)
            DIRECT.open(f"{url}/internal/force_flush").close()
            seconds = cpu_seconds(pid) - before
        with DIRECT.open(f"{url}/metrics") as response:
            stored = total(parse_series(response.read()), "vm_rows_added_to_storage_total")
    check("VictoriaMetrics' samples", stored, 2 * records * len(FORMULAS))
    return records / seconds


def _results(index: int, batch: Batch) -> pl.DataFrame:
    frame = pl.DataFrame(decode_batch(batch.body))
    values = {each.name: each.compute(*(frame[n] for n in each.counters)) for each in FORMULAS}
    return frame.select(
        pl.lit(job_id(index)).alias("job"),
        "kernel",
        *(pl.when(value.is_finite()).then(value).alias(name) for name, value in values.items()),
    )


@contextlib.contextmanager
def _serving() -> Iterator[tuple[int, str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"-httpListenAddr={address}", f"-storageDataPath={folder}", "-loggerLevel=ERROR"]
        with subprocess.Popen([PROGRAM, *flags]) as process:
            try:
                while True:
                    check(f"the exit code of {PROGRAM}", process.poll(), None)
                    with contextlib.suppress(OSError):
                        DIRECT.open(f"http://{address}/health").close()
                        break
                    time.sleep(0.1)
                yield process.pid, f"http://{address}"
            finally:
                process.kill()
