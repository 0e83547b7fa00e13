"""Real Prometheus and Alertmanager on loopback, with the shipped configs, and a webhook.

Their times are shortened, unless ALERTS_IN_REAL_TIME is set. promtool tests the real ones.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode

from tests.rig.daemon_process import fetch
from tests.rig.waiting import eventually

SERVICES = Path(__file__).parents[2] / "services"
IN_REAL_TIME = bool(os.environ.get("ALERTS_IN_REAL_TIME"))
_SHORTER = {
    r"(?<=interval: )(?<!scrape_interval: )\d+s": "500ms",
    r"(?<=\[)5m(?=\])|(?<=offset )5m": "10s",
    r"5 \* 60": "10",
    r"(?<=offset )30s|(?<=group_wait: )30s": "5s",
}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Monitoring:
    def __init__(self, folder, program):
        self.notifications = []  # each is the path that it was posted to, and its body
        self.chat = []  # the attachment of each message
        self._folder, self._program, self._processes = folder, program, []
        self._prometheus, self._alertmanager = free_address(), None
        self._webhook = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        threading.Thread(target=self._webhook.serve_forever, daemon=True).start()

    def start_alertmanager(self):
        """With the chat receiver, whose lines the shipped config has as comments."""
        self._alertmanager = free_address()
        webhook = f"127.0.0.1:{self._webhook.server_port}"
        (self._folder / "chat.url").write_text(f"http://{webhook}/chat")
        changes = {"127.0.0.1:19412": webhook, "    #slack": "    slack", "    #  ": "      "}
        changes["/run/credentials/finitewatch-alertmanager.service"] = str(self._folder)
        config = self._write("alertmanager/alertmanager.yml", changes)
        self._write("alertmanager/finitewatch.tmpl", {})
        self._spawn(
            shutil.which("alertmanager") or self._program("prometheus-alertmanager"),
            f"--config.file={config}",
            f"--storage.path={self._folder}/alerts",
            f"--web.listen-address={self._alertmanager}",
            "--cluster.listen-address=",
        )
        return self

    def start_prometheus(self, daemon, scrape="1s"):
        """A scrape that takes longer than its interval fails."""
        addresses = {
            "scrape_interval: 15s": f"scrape_interval: {'15s' if IN_REAL_TIME else scrape}",
            "127.0.0.1:19411": daemon.url.removeprefix("http://"),
            '"127.0.0.1:9093"': json.dumps(self._alertmanager) if self._alertmanager else "",
        }
        self._write("prometheus/rules.yml", {})
        self._spawn(
            self._program("prometheus"),
            f"--config.file={self._write('prometheus/prometheus.yml', addresses)}",
            f"--storage.tsdb.path={self._folder}/tsdb",
            f"--web.listen-address={self._prometheus}",
        )
        eventually(self._is_scraping, 90)
        return self

    def api(self, route, **parameters):
        status, body = fetch(f"http://{self._prometheus}/api/v1/{route}?{urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)["data"]

    def query(self, expression, *labels):
        series = self.api("query", query=expression)["result"]
        return {tuple(s["metric"][name] for name in labels): float(s["value"][1]) for s in series}

    def amtool(self, *arguments):
        command = [self._program("amtool"), f"--alertmanager.url=http://{self._alertmanager}"]
        return subprocess.run([*command, *arguments], capture_output=True, text=True)

    def pages(self, status="firing"):
        return [
            alert
            for path, body in self.notifications
            for alert in body["alerts"]
            if (path, alert["status"]) == ("/page", status)
        ]

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self._webhook.shutdown()
        self._webhook.server_close()

    def _is_scraping(self):
        assert all(process.poll() is None for process in self._processes)
        try:
            return fetch(f"http://{self._prometheus}/-/ready")[0] == 200 and self.query("up")
        except OSError:
            return False

    def _write(self, name, addresses):
        text = (SERVICES / name).read_text()
        for old, new in addresses.items():
            assert old in text
            text = text.replace(old, new)
        for pattern, shorter in () if IN_REAL_TIME else _SHORTER.items():
            text = re.sub(pattern, shorter, text)
        (path := self._folder / Path(name).name).write_text(text)
        return path

    def _spawn(self, *command):
        self._processes.append(subprocess.Popen([*command, "--log.level=warn"]))

    def _handler(self):
        notifications, chat = self.notifications, self.chat

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if self.path == "/chat":
                    chat.extend(body["attachments"])
                else:
                    notifications.append((self.path, body))
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b"ok")

        return Handler
