import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from finitewatch import Client
from finitewatch.daemon.service import _SHUTDOWN_SECONDS
from tests.rig import confined
from tests.rig.confined import settings
from tests.rig.daemon_process import finitewatch

SERVICES = Path(__file__).parents[2] / "services"
SYSTEM_UNIT = SERVICES / "finitewatch" / "finitewatch.service"
USER_UNIT = SERVICES / "finitewatch" / "user" / "finitewatch.service"
UNITS = sorted(SERVICES.rglob("*.service"))


def name(unit):
    return str(unit.relative_to(SERVICES))


@pytest.fixture
def verify(program, tmp_path):
    def run(unit, text):
        # It insists that the program is installed.
        (copy := tmp_path / unit.name).write_text(re.sub(r"(?<=ExecStart=)\S+", "/bin/true", text))
        scope = "--user" if unit == USER_UNIT else "--system"
        return subprocess.run(
            [program("systemd-analyze"), "verify", scope, "--recursive-errors=yes", copy],
            env=os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize("unit", UNITS, ids=name)
def test_systemd_accepts_the_unit_and_would_not_with_a_misspelt_key(verify, unit):
    done = verify(unit, unit.read_text())

    assert done.returncode == 0, done.stderr
    assert verify(unit, unit.read_text().replace("NoNewPriv", "NoNewPirv")).returncode != 0


@pytest.mark.parametrize("unit", [unit for unit in UNITS if unit != USER_UNIT], ids=name)
def test_systemd_rates_a_system_units_exposure_at_2_of_10_or_less(program, unit):
    command = [program("systemd-analyze"), "security", "--offline=yes", "--threshold=20", unit]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("unit", [SYSTEM_UNIT, USER_UNIT], ids=name)
def test_systemd_waits_longer_than_the_daemon_takes_to_stop(unit):
    assert int(settings(unit, "TimeoutStopSec")[0]) > _SHUTDOWN_SECONDS


def test_the_user_unit_filters_as_the_system_unit_does():
    for key in ("SystemCallFilter", "RestrictAddressFamilies"):
        assert settings(USER_UNIT, key) == settings(SYSTEM_UNIT, key)


@pytest.mark.parametrize("call", ["os.chroot('/')", "socket.socket(socket.AF_APPLETALK)"])
def test_the_units_filter_stops_what_the_daemon_has_no_need_of(program, call):
    program("systemd-analyze")
    command = [sys.executable, "-c", f"import os, socket; {call}"]

    done = subprocess.run([sys.executable, "-P", confined.__file__, SYSTEM_UNIT, *command])

    assert done.returncode == -signal.SIGSYS


def test_the_daemon_serves_queries_reloads_and_draws_under_the_units_filter(program, tmp_path):
    program("systemd-analyze")
    serve = [sys.executable, "-m", "finitewatch", "serve", "--data-dir", tmp_path / "data"]
    serve += ["--listen", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        manager.settimeout(60)
        address = f"@{manager.getsockname()[1:].decode()}"
        daemon = subprocess.Popen(
            [sys.executable, "-P", confined.__file__, SYSTEM_UNIT, *serve],
            env=os.environ | {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "2000000"},
            stderr=subprocess.PIPE,
            text=True,
        )

        def hear(*messages):
            for message in messages:
                while message not in manager.recv(4096).decode():
                    pass

        try:
            announced = re.search(r"records on (\S+), serving (\S+),", daemon.stderr.readline())
            assert announced, daemon.poll()
            endpoint, url = announced.groups()
            hear("READY=1", "WATCHDOG=1")
            with Client(endpoint, job_id="4711") as client:
                client.send([{"kernel": "gemm", "duration_ns": 9, "flops": 8, "dram_bytes": 7}])
                assert client.flush(60)
            done = finitewatch("query", "SELECT kernel FROM records", "--url", url)
            assert "gemm" in done.stdout, done.stderr
            daemon.send_signal(signal.SIGHUP)
            hear("RELOADING=1", "READY=1")
            daemon.terminate()
            assert daemon.wait(60) == 0
        finally:
            daemon.kill()
            daemon.communicate()
    assert list(tmp_path.glob("data/rooflines/*/latest.svg"))
