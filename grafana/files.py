"""The dashboards as the text of their files."""

import json

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from grafana import cluster, daemon, job

GRAFANA_VERSION = "12.1.1"
_SCHEMA_VERSION = 41  # of GRAFANA_VERSION, so that a later Grafana applies its migrations


def dashboard_files() -> dict[str, str]:
    return {
        "cluster.json": _text(cluster.dashboard()),
        "job.json": _text(job.dashboard()),
        "daemon.json": _text(daemon.dashboard()),
    }


def _text(dashboard: Dashboard) -> str:
    model = json.loads(JSONEncoder().encode(dashboard.build()))
    model["schemaVersion"] = _SCHEMA_VERSION
    for number, panel in enumerate(model["panels"], 1):
        panel["id"] = number
        if panel["type"] != "row":
            # Grafana takes an XY chart with no version for an old one, and rewrites its series.
            panel["pluginVersion"] = GRAFANA_VERSION
    # The SDK always writes `placement`, which hides the control in a menu.
    for control in (*model["links"], *model["annotations"].get("list", ())):
        del control["placement"]
    return json.dumps(model, indent=2, sort_keys=True) + "\n"
