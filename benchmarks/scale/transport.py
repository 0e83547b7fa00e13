"""The transport's limit: a process that receives each batch, decodes it and answers."""

import subprocess
import sys

import zmq

from benchmarks.scale.load import JOBS, Batch, check
from benchmarks.scale.processes import cpu_seconds
from benchmarks.scale.senders import connected, feed, standard_sources
from finitewatch.protocol.batches import decode_batch
from finitewatch.protocol.messages import Envelope, Reply


def transport_rate(batches: list[Batch], records: int) -> float:
    count = records // batches[0].rows
    with subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            endpoint = process.stdout.readline().decode().strip()
            with connected(endpoint, standard_sources(JOBS)) as senders:
                before = cpu_seconds(process.pid)
                feed(senders, batches, count)
                return count * batches[0].rows / (cpu_seconds(process.pid) - before)
        finally:
            process.kill()


def _serve() -> None:
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind("tcp://127.0.0.1:0")
    print(socket.getsockopt_string(zmq.LAST_ENDPOINT), flush=True)
    while True:
        peer, head, _, *body = socket.recv_multipart(copy=False)
        envelope = Envelope.decode(head.bytes)
        check("rows", sum(decode_batch(each.buffer).num_rows for each in body), envelope.rows)
        socket.send_multipart([peer, Reply(envelope.seq).encode()])


if __name__ == "__main__":
    _serve()
