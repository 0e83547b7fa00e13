"""A disk that fills, and a network that drops connections."""

import random
import resource
import select
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest


class SmallDisk:
    """A tmpfs in a mount namespace of its own, which needs no root.

    Where namespaces are forbidden, a limit on the daemon's file size makes its writes fail instead.
    """

    def __init__(self, folder):
        folder.mkdir()
        script = 'unshare -rm sh -c \'mount -t tmpfs -o size=32m none "$0" && echo && cat\' "$0"'
        self._holder = subprocess.Popen(
            ["sh", "-c", f"exec {script}", folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._is_mounted = bool(self._holder.stdout.readline())
        self.folder = Path(f"/proc/{self._holder.pid}/root{folder}") if self._is_mounted else folder

    def fill(self, daemon):
        if not self._is_mounted:
            resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (1, -1))
            return
        with pytest.raises(OSError, match="No space left"):
            (self.folder / "ballast").write_bytes(bytes(64 << 20))

    def free(self, daemon):
        if self._is_mounted:
            (self.folder / "ballast").unlink()
        else:
            resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (-1, -1))

    def close(self):
        self._holder.communicate()


class FlakyProxy:
    """While `is_flaky`, cuts each connection at a random byte of either direction."""

    def __init__(self, endpoint, seed):
        self._target = "127.0.0.1", int(endpoint.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._random = random.Random(seed)
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_flaky, self.cuts = True, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                budgets = self._random.randint(1, 20_000), self._random.randint(1, 600)
                threading.Thread(target=self._relay, args=[near, budgets], daemon=True).start()

    def _relay(self, near, budgets):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            left, other = {near: budgets[0], far: budgets[1]}, {near: far, far: near}
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (content := source.recv(1 << 16)):
                    return
                if self.is_flaky and len(content) >= left[source]:
                    other[source].sendall(content[: max(0, left[source])])
                    self.cuts += 1
                    return
                other[source].sendall(content)
                left[source] -= len(content)
