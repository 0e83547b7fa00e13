import json
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from urllib.parse import quote

import pyarrow as pa

from tests.rig.samples import Samples
from tests.rig.waiting import eventually

_WITHOUT_DRAWING = (
    "from finitewatch.cli import app; app.tune_for_daemon(); "
    "from finitewatch.exporters.roofline_files import RooflineFiles; "
    "RooflineFiles._draw = lambda *_: None; app.main()"
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url):
    try:
        with _DIRECT.open(url, timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def finitewatch(*arguments, **options):
    command = [sys.executable, "-m", "finitewatch", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


class DaemonProcess:
    def __init__(
        self,
        folder,
        *,
        pack=None,
        config="",
        listen="tcp://127.0.0.1:0",
        data_dir=None,
        draws=False,
    ):
        """Without `draws` it writes no `latest.svg`, which takes longer than most tests' jobs."""
        self.program = ("-m", "finitewatch") if draws else ("-c", _WITHOUT_DRAWING)
        self.data_dir = data_dir or folder / "data"
        self.endpoint, self._http = listen, "127.0.0.1:0"
        self._log = folder / "daemon.log"
        self._options = ["--data-dir", self.data_dir, "--config", folder / "config.yaml"]
        (folder / "config.yaml").write_text(config)
        if pack:
            (folder / "pack.yaml").write_text(pack)
            self._options += ["--pack", folder / "pack.yaml"]

    def spawn(self):
        """A second time, it listens where it did the first."""
        command = [sys.executable, *self.program, "serve", *self._options]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--listen", self.endpoint, "--http", self._http], stderr=log
            )
        return self.process

    def start(self):
        self.spawn()

        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"(?:taking records on (\S+), )?serving (\S+),", self.log)

        endpoint, self.url = eventually(announced, 90).groups()
        self.endpoint = endpoint or self.endpoint
        self._http = self.url.partition("//")[2]
        eventually(lambda: self.get("/-/ready")[0] == 200)
        return self

    @property
    def log(self):
        return self._log.read_text()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get(self, path):
        return fetch(self.url + path)

    def jobs(self):
        return {job["job_id"]: job for job in json.loads(self.get("/api/v1/jobs")[1])["jobs"]}

    def metrics(self):
        self.jobs()  # waits until all that was acknowledged has been processed
        return Samples(self.get("/metrics")[1].decode())

    def roofline(self, job_id):
        return json.loads(self._of_job(job_id, "roofline"))

    def report(self, job_id):
        return json.loads(self._of_job(job_id, "incidents"))

    def records(self, job_id, which):
        return pa.ipc.open_stream(self._of_job(job_id, f"records?set={which}")).read_all()

    def _of_job(self, job_id, route):
        status, body = self.get(f"/api/v1/jobs/{quote(job_id, safe='')}/{route}")
        assert status == 200, body
        return body
