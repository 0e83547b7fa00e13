"""A real daemon with keys, a token and TLS, and what an operator would use on it."""

import signal
import ssl
import subprocess
from http.client import HTTPSConnection

from finitewatch import Client
from tests.rig.commands import invoke
from tests.rig.daemon_process import DaemonProcess
from tests.rig.waiting import eventually

CONFIG = """\
access:
  key_file: daemon.key
  client_keys: clients
  token_file: http.token
  tls_certificate_file: tls.crt
  tls_key_file: tls.key
"""


def make_certificate(openssl, name):
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    subject = "-subj /CN=finitewatch -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
    command = [openssl, *options.split(), *subject.split(), *files]
    subprocess.run(command, check=True, capture_output=True)


def make_secrets(folder, openssl):
    """The keys of alice and bob are listed, and that of eve is not."""
    for name in ("daemon", "alice", "bob", "eve"):
        invoke("keygen", folder / name)
    invoke("keygen", "--token", folder / "http")
    (folder / "clients").mkdir()
    for name in ("alice.pub", "BOB.PUB"):
        (folder / "clients" / name).write_text((folder / name.lower()).read_text())
    make_certificate(openssl, folder / "tls")
    (folder / "config.yaml").write_text(CONFIG)


def secret_in(path):
    """Enough of it to find one that a message has cut short."""
    words = path.read_text().split()
    return max(words[1:] or words, key=len)[:20]


def reload(daemon):
    """Whether it worked."""

    def outcomes():
        lines = daemon.log.splitlines()
        return [line for line in lines if "reloaded the" in line or "old settings stay" in line]

    before = len(outcomes())
    daemon.process.send_signal(signal.SIGHUP)
    return "reloaded the" in eventually(lambda: outcomes()[before:])[0]


class SecuredDaemon(DaemonProcess):
    def __init__(self, folder, openssl):
        make_secrets(folder, openssl)
        super().__init__(folder, config=CONFIG)
        self.folder = folder
        self.token = (folder / "http.token").read_text().strip()
        self.trusted = (folder / "tls.crt").read_text()

    def ask(self, path, authorization=None, method="GET"):
        context = ssl.create_default_context(cadata=self.trusted)
        connection = HTTPSConnection(self.url.removeprefix("https://"), timeout=60, context=context)
        headers = {"Authorization": authorization} if authorization else {}
        try:
            body = b"SELECT 1" if method == "POST" else None
            connection.request(method, path, body, headers | {"Content-Type": "application/sql"})
            response = connection.getresponse()
            return response.status, response.read(), response.headers
        finally:
            connection.close()

    def get(self, path):
        return self.ask(path, f"Bearer {self.token}")[:2]

    def client(self, job_id, key, server_key="daemon"):
        files = key and {
            "key_file": self.folder / f"{key}.key",
            "server_key_file": self.folder / f"{server_key}.pub",
        }
        return Client(self.endpoint, job_id=job_id, close_timeout=0.2, **files or {})


def delivers(client):
    return client.send({"kernel": ["gemm"]}) and client.flush(30)
