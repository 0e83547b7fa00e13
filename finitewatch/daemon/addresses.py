"""Opens the daemon's two listening sockets, or says why it cannot."""

import errno
import os
import socket
from collections import Counter

import zmq

from finitewatch.collector.listener import Listener, ServerKeys
from finitewatch.daemon.errors import AddressInUseError, StartError
from finitewatch.protocol.endpoints import join_address, split_address


def open_listener(endpoint: str, keys: ServerKeys | None, denials: Counter[str]) -> Listener:
    try:
        address = split_address(endpoint)
        # ZeroMQ binds to numbers and interface names, but resolves no host name.
        if address and address[0] not in ("*", *(name for _, name in socket.if_nameindex())):
            endpoint = f"tcp://{join_address(_resolve(*address)[1], address[1])}"
        return Listener(endpoint, keys, denials)
    except (zmq.ZMQError, OSError) as error:
        raise _cannot_listen(endpoint, "--listen", error) from None


def open_http(address: str) -> socket.socket:
    host, port = split_address(address) or ("", 0)
    try:
        family, host = _resolve("0.0.0.0" if host == "*" else host, port)
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise _cannot_listen(address, "--http", error) from None


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    """Prefers IPv4, because clients resolve a host name to its IPv4 address."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, str(address[0])


def _cannot_listen(address: str, flag: str, error: zmq.ZMQError | OSError) -> StartError:
    if error.errno == errno.EADDRINUSE:
        return AddressInUseError(
            f"cannot listen on {address}: it is in use, perhaps by another finitewatch. "
            f"Choose another with {flag}."
        )
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return StartError(f"cannot listen on {address}: {cause}")
