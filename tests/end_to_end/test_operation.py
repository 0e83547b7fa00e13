import json
import logging
import os
import socket
import ssl
import subprocess
import sys

import pytest

from finitewatch import Client
from finitewatch.agent.client import connection
from finitewatch.daemon.config import LogConfig
from finitewatch.daemon.logs import DaemonLog
from finitewatch.daemon.systemd import Notifier
from tests.end_to_end.secured import (
    CONFIG,
    SecuredDaemon,
    delivers,
    make_certificate,
    reload,
    secret_in,
)
from tests.rig.commands import invoke
from tests.rig.daemon_process import DaemonProcess
from tests.rig.waiting import eventually

PACK = "metrics:\n  {}: {{expr: hits / misses}}\n"


@pytest.fixture
def secured(tmp_path, program, monkeypatch):
    monkeypatch.setattr(connection, "_REDIAL_SECONDS", 0.3)
    daemon = SecuredDaemon(tmp_path, program("openssl"))
    try:
        yield daemon.start()
    finally:
        daemon.kill()


@pytest.fixture
def systemd(tmp_path_factory, monkeypatch):
    """A socket in systemd's place."""
    path = tmp_path_factory.mktemp("sd") / "notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams:
        datagrams.bind(str(path))
        datagrams.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", str(path))
        monkeypatch.delenv("WATCHDOG_PID", raising=False)
        yield datagrams


def until(systemd, wanted):
    messages = [systemd.recv(4096).decode()]
    while not messages[-1].startswith(wanted):
        messages.append(systemd.recv(4096).decode())
    return messages


def invalid_metrics(daemon, job_id):
    with Client(daemon.endpoint, job_id=job_id) as client:
        client.send({"kernel": ["gemm"], "hits": [1], "misses": [0]})
        assert client.flush(30)
    return set(daemon.records(job_id, "quarantine")["metric"].to_pylist())


def test_a_reload_applies_a_new_config_and_pack_and_keeps_the_counts(serve, tmp_path):
    daemon = serve(pack=PACK.format("old_ratio"))
    assert invalid_metrics(daemon, "before") == {"old_ratio"}
    (tmp_path / "pack.yaml").write_text(PACK.format("new_ratio"))
    (tmp_path / "config.yaml").write_text("log: {format: text}")
    assert reload(daemon)
    assert " INFO reloaded the config, packs and keys" in daemon.log
    assert invalid_metrics(daemon, "after") == {"new_ratio"}
    assert daemon.jobs()["before"]["records"] == 1
    assert daemon.metrics().by("config_reloads_total", "outcome") == {"applied": 1, "failed": 0}


def test_a_bad_reload_changes_nothing_and_shows_until_a_good_one(serve, tmp_path):
    daemon = serve(pack=PACK.format("old_ratio"))
    invoke("keygen", tmp_path / "daemon")
    new_pack, text = PACK.format("new_ratio"), "log: {format: text}\n"
    cases = [
        (text + "lisen: x", new_pack, "config.yaml:2: lisen"),
        (text, "metrics:\n  new_ratio: {expr: hits /}", "pack.yaml:2"),
        (text + "access: {token_file: gone.token}", new_pack, "gone.token: cannot be read"),
        ("access: {key_file: daemon.key, client_keys: daemon.pub}", new_pack, "only a restart"),
    ]
    for number, (config, pack, cause) in enumerate(cases):
        (tmp_path / "config.yaml").write_text(config)
        (tmp_path / "pack.yaml").write_text(pack)
        assert not reload(daemon)
        assert cause in daemon.log
        assert invalid_metrics(daemon, f"job-{number}") == {"old_ratio"}
        assert daemon.metrics().total("config_last_reload_successful") == 0
    assert all(json.loads(line) for line in daemon.log.splitlines())
    (tmp_path / "config.yaml").write_text("")
    assert reload(daemon)
    metrics = daemon.metrics()
    assert metrics.total("config_last_reload_successful") == 1
    assert metrics.by("config_reloads_total", "outcome") == {"applied": 1, "failed": len(cases)}


def test_a_revoked_client_is_cut_off_and_told_while_the_others_lose_nothing(secured):
    listed = secured.folder / "clients" / "alice.pub"
    with secured.client("alice", "alice") as alice, secured.client("bob", "bob") as bob:
        assert delivers(alice)
        listed.unlink()
        assert reload(secured)
        alice.send({"kernel": ["gemm"]})
        sent = []
        eventually(lambda: sent.append(bob.send({"kernel": ["gemm"]})) or alice.stats.denial)
        assert "is not in its access.client_keys" in alice.stats.denial
        assert bob.flush(30)
        assert bob.stats.denial is None
        records = {job_id: job["records"] for job_id, job in secured.jobs().items()}
        assert records == {"alice": 1, "bob": len(sent)}

        listed.write_text((secured.folder / "alice.pub").read_text())
        assert reload(secured)
        assert alice.flush(30)
        assert alice.stats.denial is None
    assert secured.jobs()["alice"]["records"] == 2


def test_a_reload_replaces_the_key_the_token_and_the_certificate(secured, program):
    folder, old_token = secured.folder, secured.token
    invoke("keygen", folder / "new")
    invoke("keygen", "--token", folder / "new")
    make_certificate(program("openssl"), folder / "new-tls")
    with secured.client("old", "alice") as old:
        assert delivers(old)
        for name, new in (("daemon.key", "new.key"), ("http.token", "new.token")):
            (folder / new).replace(folder / name)
        (folder / "new-tls.crt").replace(folder / "tls.crt")
        assert not reload(secured)  # the certificate and its key are no pair yet
        assert secured.get("/metrics")[0] == 200
        assert delivers(old)

        (folder / "new-tls.key").replace(folder / "tls.key")
        assert reload(secured)
        assert "FINITEWATCH_SERVER_KEY_FILE" in eventually(lambda: old.stats.denial)
    with pytest.raises(ssl.SSLCertVerificationError):
        secured.get("/metrics")
    secured.trusted = (folder / "tls.crt").read_text()
    assert secured.get("/metrics")[0] == 401
    secured.token = (folder / "http.token").read_text().strip()
    with secured.client("new", "alice", "new") as new:
        assert delivers(new)
    assert secured.jobs()["new"]["records"] == 1

    (folder / "config.yaml").write_text(CONFIG.replace("tls_", "#").replace("  #", "#"))
    assert not reload(secured)
    assert "only a restart can change whether there is TLS" in secured.log
    assert old_token not in secured.log
    for name in ("daemon.key", "http.token", "tls.key"):
        assert secret_in(folder / name) not in secured.log


def test_every_line_of_the_log_is_json_and_a_flood_is_counted_instead(serve, tmp_path):
    invoke("keygen", tmp_path / "daemon")
    (tmp_path / "clients").mkdir()
    daemon = serve(config="access: {key_file: daemon.key, client_keys: clients}")
    address = ("127.0.0.1", int(daemon.url.rpartition(":")[2]))

    def flood():
        for _ in range(100):
            with socket.create_connection(address, 30) as peer:
                peer.sendall(b"not HTTP\r\n\r\n")
                peer.recv(4096)
        return daemon.metrics().total("suppressed_log_lines_total")

    eventually(flood)
    assert daemon.stop() == 0
    lines = [json.loads(line) for line in daemon.log.splitlines()]
    assert all(line.keys() >= {"time", "level", "message", "logger"} for line in lines)
    assert "lists no key" in lines[0]["message"]
    assert lines[-1]["message"] == "stopping"


@pytest.fixture
def logged(capsys):
    """Installs the daemon's log in this process, for one call."""

    def write(config, *records):
        root, ours = logging.getLogger(), logging.getLogger("finitewatch")
        handlers, level = root.handlers, ours.level
        try:
            DaemonLog().install(config)
            for fields in records:
                root.handle(logging.makeLogRecord(warning | fields))
        finally:
            root.handlers = handlers
            ours.setLevel(level)
            logging.captureWarnings(False)
        return capsys.readouterr().err.splitlines()

    warning = {"name": "library", "levelno": logging.WARNING, "levelname": "WARNING"}
    return write


def test_a_flood_of_one_message_hides_no_other_and_its_next_line_has_the_count(logged):
    flood = [{"msg": "flood %d", "args": (number,), "created": 0} for number in range(1000)]
    later = [{"msg": "other", "created": 0}, flood[0] | {"created": 1}]
    lines = [json.loads(line) for line in logged(LogConfig(format="json"), *flood, *later)]
    assert [line["message"] for line in lines[199:]] == ["flood 199", "other", "flood 0"]
    assert lines[-1]["suppressed"] == 800


def test_a_jobs_text_cannot_pass_for_a_line_of_the_log(logged):
    text = "a\n2026-01-01 ERROR forged\x1b[2J\r\u2028\udc80"
    [line] = logged(LogConfig(format="json"), {"msg": text, "job_id": text})
    assert json.loads(line)["job_id"] == text
    _, second = logged(LogConfig(format="text"), {"msg": text})
    assert second.startswith("    ")
    assert second.isprintable()


def test_the_level_holds_for_libraries_too(logged):
    assert logged(LogConfig(level="error"), {"msg": "Invalid HTTP request received."}) == []


def test_systemd_hears_of_readiness_life_reloads_and_the_end(systemd, serve, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "2000000")
    daemon = serve(draws=True)
    for message in ("READY=1", "WATCHDOG=1", "WATCHDOG=1"):
        until(systemd, message)
    assert reload(daemon)
    assert until(systemd, "RELOADING=1")[-1].startswith("RELOADING=1\nMONOTONIC_USEC=")
    until(systemd, "READY=1")
    daemon.process.terminate()
    until(systemd, "STOPPING=1")
    assert daemon.process.wait(60) == 0


def test_systemd_s_timeout_is_extended_before_the_data_folder_is_open(systemd, tmp_path):
    (tmp_path / "data").mkdir()
    os.mkfifo(tmp_path / "data" / "manifest.json")  # reading it never ends
    daemon = DaemonProcess(tmp_path)
    daemon.spawn()
    try:
        assert [len(until(systemd, "EXTEND_TIMEOUT_USEC")) for _ in range(2)] == [1, 1]
    finally:
        daemon.kill()


def test_systemd_hears_no_ready_during_a_replay_and_no_ping_while_a_thread_hangs(systemd):
    def heard(alive_at, *, is_replaying=False):
        notifier.report(is_replaying=is_replaying, fault=None, alive_at=alive_at)
        notifier.stopping()
        return {message.partition("=")[0] for message in until(systemd, "STOPPING")[:-1]}

    notifier = Notifier({"NOTIFY_SOCKET": os.environ["NOTIFY_SOCKET"], "WATCHDOG_USEC": "1"})
    assert heard(1.0, is_replaying=True) == {"STATUS", "WATCHDOG", "EXTEND_TIMEOUT_USEC"}
    assert heard(1.0) == {"READY"}
    assert heard(float("inf")) == {"WATCHDOG"}


@pytest.mark.parametrize(
    ("thread", "method", "does"),
    [
        ("collector", "finitewatch.collector.collector:Collector.run", "1 / 0"),
        ("worker", "finitewatch.daemon.worker:Worker.run", "1 / 0"),
        ("maintenance", "finitewatch.daemon.maintenance:HistoryMaintenance.run", "None"),
        ("rooflines", "finitewatch.daemon.processing:Processing._write_rooflines", "1 / 0"),
        ("http", "finitewatch.daemon.http_server:HttpServer.run", "exit(0)"),
    ],
)
def test_a_thread_that_dies_takes_the_process_down(tmp_path, thread, method, does):
    module, name = method.split(":")
    code = (
        f"from {module} import {name.partition('.')[0]}; {name} = lambda *_: {does}\n"
        "from finitewatch.cli.app import main; main()"
    )
    options = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--data-dir", tmp_path]
    result = subprocess.run(
        [sys.executable, "-c", code, "serve", *options], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    [error] = [
        line for line in map(json.loads, result.stderr.splitlines()) if line["level"] == "error"
    ]
    assert error["message"] == f"the {thread} thread died, so the daemon stops"
    assert "Traceback" in error["traceback"]
