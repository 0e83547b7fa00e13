"""A DEALER socket to the daemon, and what its monitor says of the connection.

ZeroMQ tells a refused client nothing on the socket itself, and does not try again.
"""

import math
import time
from contextlib import suppress

import zmq
from zmq.utils.monitor import parse_monitor_message

from finitewatch.wire.keys import KEY_FILE, SERVER_KEY_FILE, ClientKeys
from finitewatch.wire.limits import MAX_JSON_BYTES

_REDIAL_SECONDS = 3.0
_UNEXPLAINED_FAILURES = 3  # one is also what a daemon's restart looks like
_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Connection:
    def __init__(self, endpoint: str, keys: ClientKeys | None, queued: int) -> None:
        self.is_up = False
        self.denial: str | None = None  # why the daemon does not let us in
        self._endpoint, self._has_keys = endpoint, keys is not None
        self._failures, self._redial_at = 0, math.inf
        # Its own context, because one that was inherited through fork has lost its threads.
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.DEALER)
        self.socket.immediate = 1
        self.socket.sndhwm = queued
        self.socket.maxmsgsize = MAX_JSON_BYTES
        self.socket.reconnect_ivl_max = 1000
        self.socket.ipv6 = "[" in endpoint
        self.monitor = self.socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _FAILURES
        )
        try:
            if keys:
                self.socket.curve_secretkey = keys.secret
                self.socket.curve_publickey = zmq.curve_public(keys.secret)
                self.socket.curve_serverkey = keys.server
            self.socket.connect(endpoint)
        except zmq.ZMQError:
            self.close(0)
            raise

    def look(self) -> bool:
        """Whether the connection has dropped, and with it whatever was under way."""
        has_dropped = False
        while self.monitor.poll(0):
            event = parse_monitor_message(self.monitor.recv_multipart())
            self.is_up = event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            has_dropped |= not self.is_up
            if self.is_up:
                self.denial, self._failures, self._redial_at = None, 0, math.inf
            elif event["event"] != zmq.EVENT_DISCONNECTED:
                self._failures += 1
                self._redial_at = min(self._redial_at, time.monotonic() + _REDIAL_SECONDS)
                self.denial = self._why(event["event"], event["value"]) or self.denial
        if time.monotonic() >= self._redial_at:
            self._redial_at = math.inf
            with suppress(zmq.ZMQError):  # it may have dropped the endpoint by itself
                self.socket.disconnect(self._endpoint)
            self.socket.connect(self._endpoint)
        return has_dropped

    def close(self, linger_seconds: float) -> None:
        self.socket.disable_monitor()
        self._context.destroy(int(linger_seconds * 1000))

    def _why(self, event: int, value: int) -> str | None:
        daemon = f"the daemon at {self._endpoint}"
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return f"{daemon} refused this client's key: it is not in its access.client_keys"
        is_mismatch = value == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH
        if not is_mismatch and self._failures < _UNEXPLAINED_FAILURES:
            return None
        if not self._has_keys:
            does = "takes" if is_mismatch else "breaks off the handshake, and may take"
            return f"{daemon} {does} only clients with a key; set {KEY_FILE} and {SERVER_KEY_FILE}"
        if is_mismatch:
            return f"{daemon} has no key, and this client insists on one; unset {KEY_FILE}"
        return f"{daemon} breaks off the handshake; is {SERVER_KEY_FILE} its public key?"
