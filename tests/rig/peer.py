"""A stand-in for the daemon on a real socket, which answers only when the test says so."""

import json
from dataclasses import dataclass

import zmq

from finitewatch.protocol.batches import decode_batch


@dataclass
class Message:
    identity: bytes
    envelope: dict
    source: dict
    rows: list


class Peer:
    def __init__(self, folder):
        self.endpoint = f"ipc://{folder}/peer"
        self._context = zmq.Context()
        self._socket = None

    def listen(self):
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.rcvtimeo = 30_000
        self._socket.bind(self.endpoint)
        return self

    def crash(self):
        self._context.destroy(0)
        self._context = zmq.Context()

    def receive(self, kind=None):
        """The next message, or the next of that type, acknowledging the others."""
        while True:
            identity, envelope, source, *batch = self._socket.recv_multipart()
            rows = decode_batch(batch[0]).to_pylist() if batch else []
            message = Message(identity, json.loads(envelope), json.loads(source), rows)
            if kind in (None, message.envelope["type"]):
                return message
            self.ack(message)

    def ack(self, message):
        self.reply(message, json.dumps({"v": 1, "type": "ack", "seq": message.envelope["seq"]}))

    def reply(self, message, text):
        self._socket.send_multipart([message.identity, text.encode()])

    def until_goodbye(self):
        messages = {}
        while True:
            message = self.receive()
            messages[message.envelope["seq"]] = message
            self.ack(message)
            if message.envelope["type"] == "goodbye":
                return list(messages.values())
