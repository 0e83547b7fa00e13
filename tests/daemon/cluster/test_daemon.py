"""What a cluster's daemons accept, and which settings they refuse to start with."""

import base64
import json
import shutil
import subprocess
from contextlib import closing

import nkeys
import numpy as np
import pytest

from finitewatch import Client
from finitewatch.daemon.settings import load_settings
from finitewatch.journal.jetstream import link
from finitewatch.journal.jetstream.link import Link, LinkError
from tests.rig.cluster import PASSWORD, Together, make_certificate
from tests.rig.load import select
from tests.rig.monitoring import free_address
from tests.rig.waiting import eventually


def refusal(member):
    assert member.spawn().wait(90) == 2
    return member.log


def test_large_batches_and_answers_pass_and_a_cluster_that_differs_is_refused(cluster, program):
    collector, worker = cluster.member("collector").start(), cluster.member("worker").start()
    Together(collector, [worker], 4)
    names, values = ["k" * 60_000] * 40, np.arange(40.0)
    with Client(collector.endpoint, job_id="large") as client:
        client.send({"kernel": names[:1]} | {f"c{n:0250}": [1] for n in range(4000)})  # one row
        client.send({"kernel": names, "value": values})
        assert client.flush(60)
    assert select(worker, "SELECT count(*), sum(value) FROM records") == [(41, values.sum())]
    assert worker.records("large", "clean")["kernel"].to_pylist() == [names[0]] * 41
    assert b"ask any worker" in collector.get("/api/v1/jobs")[1]
    assert [worker.get(path)[0] for path in ("/-/commit", "/api/v1/jobs/x/roofline")] == [404] * 2
    for member in (collector, worker):
        lint = [program("promtool"), "check", "metrics"]
        subprocess.run(lint, input=member.get("/metrics")[1], check=True)
    assert "has 4 partitions" in refusal(cluster.member("collector", partitions=5))
    assert "is not the folder" in refusal(cluster.member("worker", data_dir="elsewhere"))
    assert PASSWORD not in collector.log + worker.log


@pytest.mark.thorough
def test_history_outlives_the_loss_of_all_that_jetstream_had(cluster, nats):
    daemon = cluster.member("all")
    for number in (1, 2):
        daemon.start()
        with Client(daemon.endpoint, job_id="job") as client:
            client.send({"kernel": "k"})
            assert client.flush(60)
        assert Together(daemon, [daemon], 4).metrics().total("kernel_records_total") == number
        assert select(daemon, "SELECT count(DISTINCT record_id) FROM records") == [(number,)]
        assert daemon.stop() == 0
        nats.kill()
        for server in range(3):
            shutil.rmtree(nats.folder / str(server))
        nats.start()


@pytest.fixture
def connect(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_CONNECT_SECONDS", 2.5)

    def with_settings(**jetstream):
        config = {"journal": {"backend": "jetstream"}, "jetstream": jetstream}
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        settings = load_settings(tmp_path / "config.yaml", {})
        nats = settings.config.jetstream
        options = {"tls": settings.nats_tls, "credentials_file": nats.credentials_file}
        opened = Link(
            nats.servers, user=nats.user, password=lambda: settings.nats_password, **options
        )
        with closing(opened):
            return opened.client.is_connected

    return with_settings


def test_a_wrong_password_or_authority_says_so(nats, connect, tmp_path):
    assert eventually(lambda: connect(**nats.settings))
    (tmp_path / "wrong").write_text("wrong")
    make_certificate(tmp_path)
    with pytest.raises(LinkError, match="Authorization Violation"):
        connect(**nats.settings | {"password_file": "wrong"})
    with pytest.raises(LinkError, match="certificate verify failed"):
        connect(**nats.settings | {"tls_ca_file": "ca.crt"})


def token(signer, subject, kind, **more):
    def encoded(content):
        return base64.urlsafe_b64encode(content).rstrip(b"=")

    claims = {"iss": signer.public_key.decode(), "sub": subject.public_key.decode(), "iat": 1}
    claims["nats"] = {"type": kind, "version": 2} | more
    parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, claims)
    signed = b".".join(encoded(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encoded(signer.sign(signed))).decode()


def test_a_credentials_file_logs_in_and_tls_is_never_dropped(program, connect, tmp_path):
    operator, account, user = (
        nkeys.from_seed(nkeys.encode_seed(bytes([prefix]) * 32, prefix))
        for prefix in (
            nkeys.PREFIX_BYTE_OPERATOR,
            nkeys.PREFIX_BYTE_ACCOUNT,
            nkeys.PREFIX_BYTE_USER,
        )
    )
    free, address = dict.fromkeys(("subs", "data", "payload"), -1), free_address()
    of_account = token(operator, account, "account", limits=free | {"conn": -1})
    (tmp_path / "nats.conf").write_text(
        f'listen: "{address}"\noperator: "{token(operator, operator, "operator")}"\n'
        f'resolver: MEMORY\nresolver_preload: {{{account.public_key.decode()}: "{of_account}"}}\n'
    )
    sections = {"NATS USER JWT": token(account, user, "user", **free)}
    sections["USER NKEY SEED"] = user.seed.decode()
    (tmp_path / "user.creds").write_text(
        "".join(f"-----BEGIN {k}-----\n{v}\n------END {k}------\n\n" for k, v in sections.items())
    )
    with subprocess.Popen([program("nats-server"), "-c", tmp_path / "nats.conf"]) as server:
        try:
            assert connect(servers=[address], credentials_file="user.creds")
            with pytest.raises(LinkError, match="Authorization Violation"):
                connect(servers=[address])
            with pytest.raises(LinkError, match="secure connection"):
                connect(servers=[f"tls://{address}"], credentials_file="user.creds")
        finally:
            server.kill()
