"""The commands that need no daemon, run in this process."""

import csv
import json

from typer.testing import CliRunner

from finitewatch.cli.app import make_app


def invoke(*arguments):
    return CliRunner().invoke(make_app(), list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments):
    result = invoke(*arguments, "--format", "json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def values(*arguments):
    """Of `analyze`, by group and metric."""
    return {
        (r["group"], r["metric"]): r["value"] for r in as_json("analyze", *arguments)["metrics"]
    }


def refusal(*arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (2, ""), result.stderr
    return result.stderr


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
