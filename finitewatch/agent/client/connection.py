"""A DEALER socket to the daemon, with a monitor that tracks the state of the connection.

ZeroMQ reports a failed handshake only to the monitor. After some failures ZeroMQ never reconnects,
and after others it reconnects ten times a second, so this module schedules the retries itself.
"""

import math
import struct
import time
from contextlib import suppress

import zmq

from finitewatch.protocol.keys import KEY_FILE, SERVER_KEY_FILE, ClientKeys
from finitewatch.protocol.limits import MAX_JSON_BYTES

_KEY_VARIABLES = f"{KEY_FILE} and {SERVER_KEY_FILE}"
_REDIAL_SECONDS = 3.0
# An event and its value, as zmq_socket_monitor(3) has them. pyzmq's parser would import asyncio.
_EVENT = struct.Struct("=HI")
_UNEXPLAINED_FAILURES = 3  # a restart of the daemon can also cause a single failure
_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Connection:
    def __init__(self, endpoint: str, keys: ClientKeys | None, queued: int) -> None:
        self.is_up = False
        self.denial: str | None = None  # why the daemon rejects this client
        self._endpoint, self._has_keys = endpoint, keys is not None
        self._failures, self._redial_at = 0, math.inf
        # Not the shared context: a context that was inherited through fork has lost its threads.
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

    def poll_monitor(self) -> bool:
        """Reads the monitor. Returns whether the connection broke, losing messages in transit."""
        has_dropped = has_failed = False
        while self.monitor.poll(0):
            event, value = _EVENT.unpack(self.monitor.recv_multipart()[0])
            self.is_up = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            has_dropped |= not self.is_up
            if self.is_up:
                self.denial, self._failures, self._redial_at = None, 0, math.inf
            elif event != zmq.EVENT_DISCONNECTED:
                self._failures, has_failed = self._failures + 1, True
                self._redial_at = min(self._redial_at, time.monotonic() + _REDIAL_SECONDS)
                # The two ends race, so the same failure has details on some tries and none on
                # others. Keep the cause once it is known.
                cause = self._known_cause(event, value)
                self.denial = cause or self.denial or self._likely_cause()
        if has_failed and self.denial:
            self._disconnect()
        if time.monotonic() >= self._redial_at:
            self._redial_at = math.inf
            self._disconnect()
            self.socket.connect(self._endpoint)
        return has_dropped

    def close(self, linger_seconds: float) -> None:
        self.socket.disable_monitor()
        self._context.destroy(int(linger_seconds * 1000))

    def _disconnect(self) -> None:
        with suppress(zmq.ZMQError):  # ZeroMQ may have dropped the endpoint by itself
            self.socket.disconnect(self._endpoint)

    def _known_cause(self, event: int, value: int) -> str | None:
        daemon = f"the daemon at {self._endpoint}"
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return f"{daemon} refused this client's key: it is not in its access.client_keys"
        if value != zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH:
            return None
        if self._has_keys:
            return f"{daemon} has no key, and this client insists on one; unset {_KEY_VARIABLES}"
        return f"{daemon} takes only clients with a key; set {_KEY_VARIABLES}"

    def _likely_cause(self) -> str | None:
        if self._failures < _UNEXPLAINED_FAILURES:
            return None
        fact = f"the daemon at {self._endpoint} breaks off the handshake"
        if self._has_keys:
            return f"{fact}; has it a key, and is {SERVER_KEY_FILE} the public half?"
        return f"{fact}, and may take only clients with a key; set {_KEY_VARIABLES}"
