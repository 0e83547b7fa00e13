import base64
import json
import os
import re
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from socket import create_server

import pytest
import zmq

from finitewatch import Client
from finitewatch.agent.client import connection
from finitewatch.protocol.keys import PUBLIC, KeyFileError, read_client_keys, read_keys, read_token
from tests.end_to_end.secured import CONFIG, SecuredDaemon, delivers, make_secrets, secret_in
from tests.rig.commands import invoke, refusal
from tests.rig.daemon_process import fetch
from tests.rig.waiting import eventually

ROUTES = [
    "/",
    "/metrics",
    "/api/v1/jobs",
    "/api/v1/query",
    *(f"/api/v1/jobs/listed/{route}" for route in ("roofline", "metrics", "records", "incidents")),
]
STRANGERS = [
    ("eve", "daemon", "key", "is not in its access.client_keys"),
    (None, None, "handshake", "only clients with a key; set FINITEWATCH_KEY_FILE"),
    ("alice", "eve", "handshake", "is FINITEWATCH_SERVER_KEY_FILE the public half?"),
]


@pytest.fixture(scope="module")
def secured(tmp_path_factory, program):
    daemon = SecuredDaemon(tmp_path_factory.mktemp("secured"), program("openssl"))
    try:
        with daemon.start().client("listed", "alice") as client:
            assert delivers(client)
        yield daemon
    finally:
        daemon.kill()


@pytest.fixture
def folder(tmp_path, program):
    make_secrets(tmp_path, program("openssl"))
    return tmp_path


def checked(folder, config, *flags):
    (folder / "config.yaml").write_text(config)
    return invoke("check", "--config", folder / "config.yaml", *flags)


def test_a_listed_key_gets_in_from_the_environment_too(secured, monkeypatch):
    monkeypatch.setenv("FINITEWATCH_KEY_FILE", str(secured.folder / "bob.key"))
    monkeypatch.setenv("FINITEWATCH_SERVER_KEY_FILE", str(secured.folder / "daemon.pub"))
    with Client(secured.endpoint, job_id="from-environment") as client:
        assert delivers(client)
        assert client.stats.denial is None
    assert secured.jobs()["from-environment"]["records"] == 1


@pytest.mark.parametrize(("key", "server_key", "reason", "cause"), STRANGERS)
def test_a_stranger_gets_nothing_in_and_is_told_why(
    secured, caplog, key, server_key, reason, cause
):
    before = secured.metrics().total("denied_requests_total", reason=reason)
    with secured.client("stranger", key, server_key) as client:
        client.send({"kernel": ["gemm"]})
        assert cause in eventually(lambda: client.stats.denial)
        assert not client.flush(0.2)
    assert client.stats.acknowledged == 0
    assert cause in caplog.text
    assert "stranger" not in secured.jobs()
    assert secured.metrics().total("denied_requests_total", reason=reason) > before
    if reason == "key":
        assert secret_in(secured.folder / "eve.pub") in secured.log


@pytest.mark.parametrize(("key", "server_key"), [stranger[:2] for stranger in STRANGERS])
def test_a_stranger_that_sends_regardless_gets_no_answer(secured, key, server_key):
    envelope = b'{"v":1,"type":"hello","sender":"raw","seq":0,"floor":0}'

    def dial(key, server_key):
        socket = context.socket(zmq.DEALER)
        if key:
            keys = read_client_keys(at / f"{key}.key", at / f"{server_key}.pub")
            socket.curve_secretkey, socket.curve_serverkey = keys.secret, keys.server
            socket.curve_publickey = zmq.curve_public(keys.secret)
        socket.connect(secured.endpoint)
        return socket

    at, context = secured.folder, zmq.Context()
    try:
        stranger = dial(key, server_key)
        if stranger.poll(0, zmq.POLLOUT):
            stranger.send_multipart(
                [envelope, b'{"job_id":"raw-stranger","node":"n"}'], zmq.NOBLOCK
            )
        friend = dial("alice", "daemon")
        friend.send_multipart([envelope, b'{"job_id":"raw-friend","node":"n"}'])
        assert friend.poll(30_000)
        assert json.loads(friend.recv())["type"] == "ack"
        assert not stranger.poll(300)
    finally:
        context.destroy(0)
    assert "raw-stranger" not in secured.jobs()


@pytest.mark.parametrize(("key", "server_key", "reason", "cause"), STRANGERS)
def test_send_tells_a_stranger_why_and_exits_with_3(
    secured, tmp_path, monkeypatch, key, server_key, reason, cause
):
    if key:
        monkeypatch.setenv("FINITEWATCH_KEY_FILE", str(secured.folder / f"{key}.key"))
        monkeypatch.setenv("FINITEWATCH_SERVER_KEY_FILE", str(secured.folder / f"{server_key}.pub"))
    (tmp_path / "a.csv").write_text("kernel,hits\ngemm,1\n")
    result = invoke("send", tmp_path / "a.csv", "--to", secured.endpoint, "--timeout", 30)
    assert result.exit_code == 3
    assert cause in result.stderr


def test_a_refused_client_does_not_repeat_itself_at_each_try(secured, caplog, monkeypatch):
    def tries():
        return secured.metrics().total("denied_requests_total", reason="handshake")

    monkeypatch.setattr(connection, "_REDIAL_SECONDS", 0.01)
    before = tries()
    with secured.client("stranger", None):
        eventually(lambda: tries() > before + 15)
    assert 1 <= caplog.text.count("only clients with a key") <= 2  # a guess, and then the cause


def test_a_refused_client_stops_dialling_until_its_next_try(secured, monkeypatch):
    monkeypatch.setattr(connection, "_REDIAL_SECONDS", 3600)
    keys = read_client_keys(secured.folder / "alice.key", secured.folder / "eve.pub")
    refused = connection.Connection(secured.endpoint, keys, queued=1)
    try:
        eventually(lambda: refused.poll_monitor() and refused.denial)
        eventually(lambda: not refused.poll_monitor() and not refused.monitor.poll(1500))
    finally:
        refused.close(0)


def test_a_client_with_a_key_sends_nothing_to_a_daemon_without_one(daemon, folder):
    files = {"key_file": folder / "alice.key", "server_key_file": folder / "daemon.pub"}
    with Client(daemon.endpoint, job_id="careful", close_timeout=0.2, **files) as client:
        client.send({"kernel": ["gemm"]})
        assert re.search("has no key|has it a key", eventually(lambda: client.stats.denial))
    assert "careful" not in daemon.jobs()


@pytest.mark.parametrize("route", [*ROUTES, "/nowhere", "/-/ready/../../metrics", "/-/ready/"])
def test_without_the_token_a_route_gives_nothing(secured, route):
    token, method = secured.token, "POST" if route.endswith("query") else "GET"
    wrong = [f"Bearer {token[:-1]}", f"Bearer {token}x", "Bearer é", f"Token {token}", token]
    wrong += ["Bearer", "Basic !", "Basic é", f"Basic {base64.b64encode(token.encode()).decode()}"]
    for authorization in [None, *wrong]:
        status, body, _ = secured.ask(route, authorization, method)
        assert status == 401
        assert json.loads(body)["error"] in ("the token is wrong", "this daemon needs its token")
    assert secured.ask(route, f"Bearer {token}", method)[0] in (
        (200,) if route in ROUTES else (404, 307)
    )


def test_the_probes_need_no_token(secured):
    assert secured.ask("/-/healthy")[:2] == (200, b"healthy\n")
    assert secured.ask("/-/ready", "Bearer wrong")[:2] == (200, b"ready\n")


def test_a_browser_can_give_the_token_as_a_password(secured):
    assert 'Basic realm="finitewatch"' in secured.ask("/")[2].get_all("WWW-Authenticate")
    password = base64.b64encode(f"anyone:{secured.token}".encode()).decode()
    assert secured.ask("/", f"Basic {password}")[0] == 200


def test_commands_say_what_they_lack_until_they_have_certificate_and_token(
    secured, tmp_path, monkeypatch
):
    def status(url=secured.url):
        result = invoke("status", "--url", url)
        return result.exit_code, result.stderr + result.stdout

    def assert_says(code, text, **url):
        found, said = status(**url)
        assert (found, text in said) == (code, True), said

    assert_says(3, "use https://", url=secured.url.replace("https", "http"))
    assert_says(3, "is not trusted")
    monkeypatch.setenv("FINITEWATCH_CA_FILE", str(secured.folder / "daemon.pub"))
    assert_says(2, "holds no PEM certificate")
    monkeypatch.setenv("FINITEWATCH_CA_FILE", str(secured.folder / "tls.crt"))
    assert_says(3, "needs its token; FINITEWATCH_TOKEN_FILE")
    invoke("keygen", "--token", tmp_path / "other")
    monkeypatch.setenv("FINITEWATCH_TOKEN_FILE", str(tmp_path / "other.token"))
    assert_says(3, "the token is wrong")
    monkeypatch.setenv("FINITEWATCH_TOKEN_FILE", str(secured.folder / "http.token"))
    assert_says(0, "listed")


def test_https_to_a_daemon_without_tls_is_told_to_use_http(daemon):
    result = invoke("status", "--url", daemon.url.replace("http", "https"))
    assert result.exit_code == 3
    assert "use http://" in result.stderr


def test_prometheus_scrapes_with_the_settings_in_the_manual(secured, tmp_path, program):
    page = (Path(__file__).parents[2] / "docs" / "run-a-site.md").read_text()
    settings = re.search(r"```yaml\n(scrape_configs:.*?)```", page, re.DOTALL)[1]
    settings = settings.replace("/etc/prometheus/finitewatch", str(secured.folder))
    settings = settings.replace("monitor.example.org:19411", secured.url.removeprefix("https://"))
    (tmp_path / "prometheus.yml").write_text("global: {scrape_interval: 1s}\n" + settings)
    with create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def has_scraped():
        with suppress(OSError):
            return b'"value"' in fetch(f"http://{address}/api/v1/query?query=finitewatch_ready")[1]

    command = [program("prometheus"), f"--web.listen-address={address}", "--log.level=warn"]
    prometheus = subprocess.Popen(
        [*command, "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"], cwd=tmp_path
    )
    try:
        eventually(has_scraped)
    finally:
        prometheus.kill()
        prometheus.wait()


@pytest.mark.parametrize(
    ("address", "guard"),
    [
        *((f"listen: tcp://{host}:1", "key_file") for host in ("*", "0.0.0.0", "[::]", "eth0")),
        *((f"http: '{host}:1'", "token_file") for host in ("*", "192.0.2.1", "node.invalid")),
    ],
)
def test_an_address_beyond_loopback_needs_its_guards_or_consent(folder, address, guard):
    refused = checked(folder, address)
    assert refused.exit_code == 2
    assert re.search(rf"config.yaml:1: .* needs access.{guard} .* --insecure", refused.stderr)
    assert checked(folder, address, "--insecure").exit_code == 0
    assert checked(folder, f"{address}\n{CONFIG}").exit_code == 0


def test_no_secret_reaches_the_log_the_data_or_the_metrics(secured):
    secured.ask(f"/metrics?token={secured.token}", f"Bearer {secured.token}x")
    with secured.client("stranger", "eve") as client:
        denial = eventually(lambda: client.stats.denial)
    written = (secured.log + denial + secured.metrics().text).encode()
    for file in secured.data_dir.glob("journal/*"):
        with file.open("rb") as opened:
            written += opened.read(1 << 20)
    for name in ("daemon.key", "alice.key", "eve.key", "http.token", "tls.key"):
        assert secret_in(secured.folder / name).encode() not in written


@pytest.mark.parametrize("secret", ["daemon.key", "http.token", "tls.key"])
@pytest.mark.parametrize("setting", re.findall(r"  (\w+):", CONFIG))
def test_a_secret_in_the_wrong_place_of_a_config_is_not_repeated(folder, setting, secret):
    (folder / "damaged.txt").write_text(f"? {(folder / secret).read_text()}")
    for value in (secret, "damaged.txt", (folder / secret).read_text().strip()):
        config = CONFIG.replace(re.search(rf"  {setting}: (.*)", CONFIG)[1], json.dumps(value))
        result = checked(folder, config)
        assert result.exit_code == 2 or value == secret
        assert secret_in(folder / secret) not in result.stderr


def test_a_secret_in_place_of_its_file_in_the_environment_is_not_repeated(
    secured, monkeypatch, caplog
):
    monkeypatch.setenv("FINITEWATCH_TOKEN_FILE", secured.token)
    said = refusal("status", "--url", secured.url)
    assert "must be a path" in said
    assert secured.token not in said
    monkeypatch.setenv("FINITEWATCH_KEY_FILE", (secured.folder / "alice.key").read_text().strip())
    monkeypatch.setenv("FINITEWATCH_SERVER_KEY_FILE", str(secured.folder / "daemon.pub"))
    with Client(secured.endpoint) as client:
        assert "must be a path" in eventually(lambda: client.stats.denial)
    assert secret_in(secured.folder / "alice.key") not in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("daemon.key", "daemon.pub", "daemon.pub:1: this is the other half"),
        ("clients", "alice.key", "alice.key:1: this is the other half"),
        ("clients", "nowhere", "nowhere: cannot be read"),
        ("clients", "x" * 300, "File name too long"),
        ("clients", '""', "config.yaml:3: access.client_keys: this is no path"),
        ("http.token", "gone.token", "gone.token: cannot be read"),
        ("http.token", '"a\\0b"', "config.yaml:4: access.token_file: this is no path"),
        ("http.token", "~no-such-user/token", "config.yaml:4: access.token_file: the user"),
        ("access:", "data_dir: ~no-such-user\naccess:", "config.yaml:1: data_dir: the user"),
        ("access:", "packs: [~no-such-user]\naccess:", "config.yaml:1: packs.0: the user"),
        ("tls.key", "daemon.key", "must be PEM, a pair"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_file_is_refused_with_its_cause(folder, old, new, cause):
    result = checked(folder, CONFIG.replace(old, new))
    assert result.exit_code == 2
    assert cause in result.stderr


def test_an_unreadable_allow_list_is_refused_and_not_taken_for_empty(folder, program):
    command = [sys.executable, "-m", "finitewatch", "check", "--config", folder / "config.yaml"]
    if os.geteuid() == 0:  # root reads any folder
        command = [program("setpriv"), "--bounding-set=-dac_override,-dac_read_search", *command]
    (folder / "clients").chmod(0)
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (folder / "clients").chmod(0o700)
    assert result.returncode == 2
    assert "clients: cannot be read: Permission denied" in result.stderr


def test_an_allow_list_may_be_one_file_with_comments_as_windows_saves_it(folder):
    lines = [(folder / f"{name}.pub").read_text().strip() for name in ("alice", "bob")]
    text = f"# nodes\r\n{lines[0]} # Zoë's\r\n\r\n  {lines[1]}"
    (folder / "list").write_text(text, "utf-8-sig")
    assert read_keys(folder / "list", PUBLIC) == [line[-40:].encode() for line in lines]
    (folder / "list").write_text(text, "utf-16")
    for read in (read_token, lambda path: read_keys(path, PUBLIC)):
        with pytest.raises(KeyFileError, match="save the file as UTF-8"):
            read(folder / "list")


def test_an_allow_list_that_is_too_long_is_refused_and_not_cut(folder):
    (folder / "list").write_text("#" * (4 << 20) + "\n" + (folder / "alice.pub").read_text())
    with pytest.raises(KeyFileError, match="at most 4 MiB"):
        read_keys(folder / "list", PUBLIC)


def test_keygen_makes_a_pair_and_a_token_whose_secrets_only_the_owner_reads(tmp_path):
    name, umask = tmp_path / "keys" / "a", os.umask(0)
    try:
        said = invoke("keygen", name).output + invoke("keygen", "--token", name).output
    finally:
        os.umask(umask)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in name.parent.iterdir()}
    assert modes == {"a.key": 0o600, "a.pub": 0o644, "a.token": 0o600}
    keys = read_client_keys(f"{name}.key", f"{name}.pub")
    assert zmq.curve_public(keys.secret) == keys.server
    assert keys.secret.decode() not in said + repr(keys)
    assert read_token(name.with_suffix(".token")) not in said


@pytest.mark.parametrize("taken", ["a.key", "a.pub", "a.token"])
def test_keygen_overwrites_nothing_and_follows_no_link(tmp_path, taken):
    arguments = ["keygen", tmp_path / "a", *["--token"] * taken.endswith("token")]
    (tmp_path / taken).symlink_to(tmp_path / "elsewhere")
    assert "is there already" in refusal(*arguments)
    assert [file.name for file in tmp_path.iterdir()] == [taken]
    (tmp_path / "elsewhere").write_text("mine")
    assert "is there already" in refusal(*arguments)
    assert (tmp_path / taken).read_text() == "mine"


def test_keygen_leaves_nothing_behind_when_it_fails(tmp_path, monkeypatch):
    def full_at_the_second(path, *arguments, real=os.open):
        if str(path).endswith(".pub"):
            raise OSError(28, "No space left on device")
        return real(path, *arguments)

    monkeypatch.chdir(tmp_path)
    assert "must end in a name" in refusal("keygen", ".")
    monkeypatch.setattr(os, "open", full_at_the_second)
    assert "a.pub: cannot be written: No space" in refusal("keygen", "a")
    assert not list(tmp_path.iterdir())
