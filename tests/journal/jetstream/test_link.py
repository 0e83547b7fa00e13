"""Servers that hang, as on a machine that has lost its power, and calls that do not end."""

import asyncio
import json
import signal
import subprocess
from contextlib import ExitStack, closing, suppress

import pytest

from finitewatch.journal.jetstream import link
from finitewatch.journal.jetstream.link import Link, LinkError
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


def test_a_connection_attempt_that_misses_its_cancellation_still_ends(monkeypatch):
    async def connect(*_, **__):
        for _ in range(3):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(5)
        await asyncio.sleep(5)

    monkeypatch.setattr(link, "_CONNECT_SECONDS", 0.1)
    monkeypatch.setattr(link._Client, "connect", connect)
    with pytest.raises(LinkError, match=r"cannot connect to NATS .* no answer"):
        Link([f"nats://{free_address()}"])
