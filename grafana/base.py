"""What the dashboards share: the data source, the links between them, and variables."""

from grafana_foundation_sdk.builders.dashboard import (
    Dashboard,
    DashboardLink,
    DatasourceVariable,
    QueryVariable,
)
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    VariableRefresh,
    VariableSort,
)

PROMETHEUS = DataSourceRef(type_val="prometheus", uid="${datasource}")
NO_DAEMON = "No daemon"
_NAMES = ("cluster", "job", "daemon")


def new_dashboard(name: str, description: str, since: str) -> Dashboard:
    return (
        Dashboard(f"finitewatch / {name.title()}")
        .uid(f"finitewatch-{name}")
        .description(description)
        .tags(["finitewatch"])
        .time(f"now-{since}", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .links(
            [
                DashboardLink(other.title()).url(url_of(other)).icon("dashboard").keep_time(True)
                for other in _NAMES
                if other != name
            ]
        )
    )


def url_of(name: str) -> str:
    return f"/d/finitewatch-{name}?var-datasource=${{datasource:percentencode}}"


def label_variable(name: str, selector: str, label: str) -> QueryVariable:
    return query_variable(name, f"label_values({selector}, {label})")


def query_variable(name: str, query: str) -> QueryVariable:
    return (
        QueryVariable(name)
        .label(name.title())
        .datasource(PROMETHEUS)
        .query(query)
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.NATURAL_ASC)
    )
