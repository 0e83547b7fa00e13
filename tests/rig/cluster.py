"""Three real NATS servers on loopback, with the shipped config, and daemons on top of them."""

import json
import os
import subprocess
import uuid

from finitewatch.journal.jetstream.layout import Layout
from tests.rig.daemon_process import DaemonProcess
from tests.rig.monitoring import SERVICES, free_address
from tests.rig.samples import Samples
from tests.rig.waiting import eventually

PASSWORD = "correct horse battery staple"


def make_certificate(folder):
    """It is its own authority."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = "-subj /CN=nats -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"
    subprocess.run([*command.split(), *names.split()], cwd=folder, check=True, capture_output=True)
    (folder / "ca.crt").write_bytes((folder / "tls.crt").read_bytes())


class Nats:
    def __init__(self, folder, program):
        self.folder, self._program, self.processes = folder, program, {}
        self._clients, self._peers = ([free_address() for _ in range(3)] for _ in range(2))
        make_certificate(folder)
        (folder / "password").write_text(f"{PASSWORD}\n")
        (folder / "password.conf").write_text(f'PASSWORD: "{PASSWORD}"\n')
        self.settings = {
            "servers": [f"tls://{address}" for address in self._clients],
            "user": "finitewatch",
            "password_file": str(folder / "password"),
            "tls_ca_file": str(folder / "ca.crt"),
        }

    def start(self, *numbers):
        text = (SERVICES / "nats" / "nats.conf").read_text().replace("/etc/nats", str(self.folder))
        for number, peer in enumerate(self._peers, 1):
            text = text.replace(f"nats://nats{number}.example.org:6222", f"nats://{peer}")
        for n in numbers or range(3):
            (path := self.folder / f"{n}.conf").write_text(
                text.replace("/var/lib/nats", f"{self.folder}/{n}")
            )
            own = {"NAME": f"nats{n}", "CLIENTS": self._clients[n], "PEERS": self._peers[n]}
            environ = os.environ | {f"NATS_{key}": f'"{value}"' for key, value in own.items()}
            command = [self._program, "-c", path, "--log", self.folder / f"{n}.log"]
            self.processes[n] = subprocess.Popen(command, env=environ)
        return self

    def kill(self, *numbers):
        for number in numbers or list(self.processes):
            process = self.processes.pop(number)
            process.kill()
            process.wait()

    close = kill


class Cluster:
    def __init__(self, folder, nats, partitions=4):
        self.folder, self.members = folder, []
        self.layout = Layout(f"t{uuid.uuid4().hex[:8]}", partitions)
        own = {"name": self.layout.name, "partitions": partitions, "lease_seconds": 3}
        self.config = {
            "journal": {"backend": "jetstream", "max_bytes": 1 << 28, "checkpoint_seconds": 0.5},
            "jetstream": nats.settings | own,
        }

    def member(self, role, data_dir="shared", **jetstream):
        (folder := self.folder / f"{role}{len(self.members)}").mkdir()
        config = self.config | {"role": role, "jetstream": self.config["jetstream"] | jetstream}
        daemon = DaemonProcess(folder, config=json.dumps(config), data_dir=self.folder / data_dir)
        self.members.append(daemon)
        return daemon

    def close(self):
        for member in self.members:
            member.kill()


def held_by(worker):
    scraped = Samples(worker.get("/metrics")[1].decode())
    return {int(each.labels["partition"]) for each in scraped.matching("journal_bytes")}


class Together:
    """Some workers and a collector, to be asked as if they were one daemon."""

    def __init__(self, collector, workers, partitions):
        self.endpoint, self.url, self._workers = collector.endpoint, workers[0].url, workers

        def is_shared_out():
            held = [held_by(worker) for worker in workers]
            sizes = [len(each) for each in held]
            is_even = max(sizes) - min(sizes) <= 1
            return is_even and sorted(n for each in held for n in each) == list(range(partitions))

        eventually(is_shared_out, 60)

    def metrics(self):
        self._workers[0].jobs()
        return Samples("".join(worker.get("/metrics")[1].decode() for worker in self._workers))
