import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from finitewatch.daemon.settings import load_settings

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


@pytest.fixture(scope="module")
def compose(program):
    def config(**environ):
        file = DEPLOY / "compose" / "compose.yaml"
        command = [program("docker-compose"), "--env-file", os.devnull, "--file", file, "config"]
        return subprocess.run(
            [*command, "--format", "json"], env=environ, capture_output=True, text=True
        )

    return config


@pytest.fixture(scope="module")
def services(compose):
    done = compose(GRAFANA_PASSWORD="chosen")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


def mounts(service):
    binds = [volume for volume in service["volumes"] if volume["type"] == "bind"]
    return {volume["target"]: Path(volume["source"]) for volume in binds}


def mounted_config(service, root):
    for target, source in mounts(service).items():
        (root / target[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / target[1:])
    return root / re.search(r"--config.file=/(\S+)", " ".join(service["command"]))[1]


def test_it_does_not_start_without_a_password_for_grafana(compose):
    done = compose()

    assert done.returncode != 0
    assert "choose a password" in done.stderr


def test_ports_are_published_on_loopback_only(services):
    assert set(services) == {"finitewatch", "prometheus", "alertmanager", "grafana"}
    assert {port["host_ip"] for s in services.values() for port in s["ports"]} == {"127.0.0.1"}


def test_the_daemon_s_config_has_the_published_ports(services):
    daemon = services["finitewatch"]
    config = load_settings(mounts(daemon)[daemon["command"][-1]], {}).config

    assert [f"tcp://0.0.0.0:{daemon['ports'][0]['target']}"] == [config.listen]
    assert config.external_url == "http://{host_ip}:{published}".format(**daemon["ports"][1])


def test_prometheus_accepts_its_config_with_the_one_rules_file(services, program, tmp_path):
    config = mounted_config(services["prometheus"], tmp_path)

    subprocess.run([program("promtool"), "check", "config", config], check=True)
    assert ROOT / "services/prometheus/rules.yml" in mounts(services["prometheus"]).values()


def test_its_prometheus_config_differs_from_the_shipped_one_only_in_addresses():
    shipped = (ROOT / "services" / "prometheus" / "prometheus.yml").read_text()
    for service, port in (("finitewatch", 19411), ("alertmanager", 9093)):
        shipped = shipped.replace(f"127.0.0.1:{port}", f"{service}:{port}")

    own = (DEPLOY / "compose" / "prometheus.yml").read_text()
    assert yaml.safe_load(own) == yaml.safe_load(shipped)


def test_alertmanager_accepts_its_config(services, program, tmp_path):
    config = mounted_config(services["alertmanager"], tmp_path)

    subprocess.run([program("amtool"), "check-config", config], check=True)


def test_grafana_has_the_dashboards_and_the_url_where_its_provisioning_looks(services):
    grafana = services["grafana"]
    mounted = mounts(grafana)
    (dashboards,) = mounted["/etc/grafana/provisioning/dashboards"].glob("*.yaml")
    (sources,) = mounted["/etc/grafana/provisioning/datasources"].glob("*.yaml")

    (provider,) = yaml.safe_load(dashboards.read_text())["providers"]
    assert mounted[provider["options"]["path"]] == ROOT / "grafana" / "dashboards"
    (source,) = yaml.safe_load(sources.read_text())["datasources"]
    assert grafana["environment"][source["url"].strip("${}")] == "http://prometheus:9090"


def test_the_image_copies_just_what_its_ignore_file_lets_through(services):
    build = services["finitewatch"]["build"]
    dockerfile = Path(build["context"], build["dockerfile"])
    copies = re.findall(r"^COPY (?!--from)(.+) \S+$", dockerfile.read_text(), re.MULTILINE)
    ignored = Path(f"{dockerfile}.dockerignore").read_text()

    copied = set(" ".join(copies).split())
    assert copied == set(re.findall(r"^!(.+)$", ignored, re.MULTILINE))
    assert all(Path(build["context"], name).exists() for name in copied)
