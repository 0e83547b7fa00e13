"""A server that hangs with its connections open, as on a machine that has lost its power."""

import json
import signal
import subprocess
from contextlib import ExitStack, closing

from finitewatch.journal.jetstream import link
from finitewatch.journal.jetstream.link import Link
from tests.rig.monitoring import free_address
from tests.rig.waiting import eventually


def test_a_server_that_hangs_is_left_with_bytes_unsent(program, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_PING_SECONDS", 0.2)
    servers = {}
    with ExitStack() as stack:
        for number in range(2):
            address, path = free_address(), tmp_path / f"{number}.conf"
            path.write_text(json.dumps({"listen": address}))
            servers[address] = subprocess.Popen([program("nats-server"), "-c", path])
            stack.enter_context(servers[address])
            stack.callback(servers[address].kill)
        opened = stack.enter_context(closing(Link([f"nats://{each}" for each in servers])))
        client, first = opened.client, opened.client.connected_url.netloc
        servers[first].send_signal(signal.SIGSTOP)

        async def flood():
            client._transport.write(b"PING\r\n" * (4 << 20))

        opened.call(flood())
        eventually(lambda: client.is_connected and client.connected_url.netloc != first, 20)
