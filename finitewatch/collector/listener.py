"""The listening socket, and who may use it.

CURVE alone admits any client that knows the daemon's public key. The allow-list is a ZAP handler
(ZeroMQ RFC 27), which runs in the collector's own loop.
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from finitewatch.protocol.limits import MAX_FRAME_BYTES

_log = logging.getLogger(__name__)

_QUEUED_PER_SENDER = 8
_KEPT_FRAMES = 4  # one more than any message has
_REBIND_TRIES = 50
_FAILED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


@dataclass(frozen=True, slots=True)
class ServerKeys:
    secret: bytes = field(repr=False)
    clients: frozenset[bytes]


class Listener:
    def __init__(self, endpoint: str, keys: ServerKeys | None, denials: Counter[str]) -> None:
        self.keys = keys  # another thread may replace them, but not remove them
        self._denials = denials
        self._context = zmq.Context()
        self._context.max_sockets = 16
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        try:
            self._listen(endpoint)
        except zmq.ZMQError:
            self.close()
            raise

    def wait(self, milliseconds: int) -> None:
        if self._has_revoked_peer or (self.keys and self.keys.secret != self._secret):
            self._rebind()
        self._poller.poll(milliseconds)
        while self._zap.poll(0):
            self._zap.send_multipart(self._zap_reply(self._zap.recv_multipart()))
        while self._monitor.poll(0):
            self._monitor.recv_multipart()
            self._denials["handshake"] += 1

    def receive(self) -> tuple[bytes, list[zmq.Frame]] | None:
        """A peer and its message's first frames, uncopied. No frames if the key is revoked."""
        try:
            peer = self._socket.recv(zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return None
        frames, more = list[zmq.Frame](), True
        while more:
            frame = self._socket.recv(copy=False)
            more = frame.more
            if len(frames) < _KEPT_FRAMES:
                frames.append(frame)
        if self.keys and str(frames[0].get("User-Id")).encode() not in self.keys.clients:
            self._denials["key"] += 1
            self._has_revoked_peer = True
            return peer.bytes, []
        return peer.bytes, frames

    def reply(self, peer: bytes, frame: bytes) -> None:
        """ZeroMQ drops the reply if the peer has gone, or does not read."""
        self._socket.send_multipart([peer, frame])

    def close(self) -> None:
        self._context.destroy()

    def _zap_reply(self, request: list[bytes]) -> list[bytes]:
        version, number, _domain, address, _identity, mechanism, *credentials = request
        key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
        if self.keys and key in self.keys.clients:
            return [version, number, b"200", b"OK", key, b""]
        self._denials["key"] += 1
        _log.warning(
            "refused a client at %s: its public key %s is not listed",
            address.decode(),
            key.decode(),
        )
        return [version, number, b"400", b"key not listed", b"", b""]

    def _listen(self, endpoint: str) -> None:
        keys = self.keys
        socket = self._context.socket(zmq.ROUTER)
        socket.maxmsgsize = MAX_FRAME_BYTES
        socket.rcvhwm = _QUEUED_PER_SENDER
        socket.backlog = 4096
        socket.tcp_keepalive = 1  # or the connections of crashed nodes stay for ever
        socket.ipv6 = "[" in endpoint
        socket.linger = 500
        if keys:
            socket.curve_server, socket.curve_secretkey = True, keys.secret
            socket.zap_domain = b"finitewatch"
        try:
            socket.bind(endpoint)
        except zmq.ZMQError:
            socket.close(0)
            raise
        self._socket, self._secret = socket, keys and keys.secret
        self._has_revoked_peer = False
        self._monitor = socket.get_monitor_socket(
            _FAILED, f"inproc://monitor-{time.monotonic_ns()}"
        )
        self._poller = zmq.Poller()
        for each in (socket, self._zap, self._monitor):
            self._poller.register(each, zmq.POLLIN)
        self.endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _rebind(self) -> None:
        """Drops every connection. Clients reconnect, and resend their unanswered messages.

        A new secret key needs this, because a socket keeps the key that it was bound with. So does
        a revoked client key: ZeroMQ cannot disconnect one peer, and only a new handshake tells
        the client why it gets no answer.
        """
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(0)
        for tries_left in reversed(range(_REBIND_TRIES)):
            time.sleep(0.1)  # the old socket closes in ZeroMQ's own thread
            try:
                self._listen(self.endpoint)
                return
            except zmq.ZMQError:
                if not tries_left:
                    raise
