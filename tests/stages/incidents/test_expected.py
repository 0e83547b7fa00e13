import math

import pytest

import finitewatch
from finitewatch.daemon.config_file import load_config
from finitewatch.stages.incidents.expected import Expected
from finitewatch.yaml_file import SettingsError
from tests.end_to_end.secured import reload
from tests.rig.offline import Offline
from tests.stages.incidents.test_bursts import PACK, observed, power, ratio, verdicts
from tests.stages.incidents.test_divergence import send, steps


def expecting(*names, job_id="*"):
    return Offline(PACK, expected=tuple(Expected(name, job_id) for name in names))


def counter(run):
    run.send(power(50))


def metric(run):
    run.send(ratio(0))
    run.send(ratio(90))


def tensor(run):
    run.tensors([observed(step, nan=1) for step in range(20)])


@pytest.mark.parametrize(
    ("make", "name", "severity"),
    [(counter, "pow*", "critical"), (metric, "ratio", "warning"), (tensor, "logits", "critical")],
)
def test_an_expected_series_is_counted_and_opens_no_incident(make, name, severity):
    runs = expecting("other"), expecting(name)
    for run in runs:
        make(run)
    assert [verdicts(run) for run in runs] == [[(severity, "open")], []]
    family = "tensor_invalid_values_total" if make is tensor else "invalid_values_total"
    assert runs[0].metrics().total(family) == runs[1].metrics().total(family) > 0


def test_a_declaration_keeps_to_its_jobs():
    run = expecting("power", "logits", job_id="sweep-*")
    for job_id in ("sweep-1", "train"):
        run.send(power(50), job_id)
        run.tensors([observed(0, nan=1)], job_id)
    assert run.incidents("sweep-1") == []
    assert [each["name"] for each in run.incidents("train")[0]["series"]] == ["power", "logits"]


@pytest.mark.parametrize(("bad", "severity"), [(9, "warning"), (10, "critical")])
def test_expected_values_neither_add_to_another_burst_nor_begin_it(bad, severity):
    run = expecting("power", "logits")
    tensor(run)
    run.send(power(100) | {"volts": [1.0] * (100 - bad) + [math.nan] * bad})
    [incident] = run.incidents()
    assert (incident["severity"], incident["origin"]["metric"]) == (severity, "volts")
    assert [each["name"] for each in incident["series"]] == ["volts"]


def test_a_name_with_brackets_stands_for_itself():
    run = expecting("TCC_HIT[0]")
    run.send({"kernel": "k", "TCC_HIT[0]": [math.nan] * 10})
    assert run.incidents() == []


@pytest.mark.parametrize(
    ("damaged", "names", "pages"),
    [(2, "m.a\nm.b", 0), (2, "m.a\nn.b", 1), (2, "m.a", 1), (1, None, 1)],
)
def test_damage_is_excused_only_if_all_of_it_is_named_and_expected(damaged, names, pages):
    run = expecting("m")
    named = {"damaged": damaged, "damaged_buffers": names, "only_buffers": 1}
    send(run, 0, [[row | named for row in batch] for batch in steps(4, 2)])
    assert verdicts(run) == [("critical", "open")] * pages


def test_an_expected_buffer_is_not_the_origin_of_another_s_damage_in_the_same_step():
    run = expecting("m.a")
    named = {"damaged": 2, "damaged_buffers": "m.a\nm.b", "only_buffers": 1, "tensor": "m.a"}
    send(run, 0, [[row | named for row in batch] for batch in steps(4, 2)])
    [incident] = run.incidents()
    assert (incident["origin"]["tensor"], incident["origin"]["doubts"]) == (None, ["gap"])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [("power", "such as {name: ...}"), ("{job_id: a}", "required"), ("{name: ''}", "no pattern")],
)
def test_a_bad_declaration_is_refused_with_its_line(tmp_path, entry, cause):
    (tmp_path / "config.yaml").write_text(f"incidents:\n  expected:\n    - {entry}\n")
    with pytest.raises(SettingsError, match=r"config\.yaml:3: incidents\.expected\.0") as error:
        load_config(tmp_path / "config.yaml", {})
    assert cause in str(error.value)


def test_sighup_applies_a_declaration(serve, tmp_path):
    daemon = serve()

    def incidents(job_id):
        with finitewatch.Client(daemon.endpoint, job_id=job_id) as client:
            client.send(power(50))
            assert client.flush(30)
        return daemon.report(job_id)["incidents"]

    assert incidents("4710")
    (tmp_path / "config.yaml").write_text("incidents: {expected: [{name: power, job_id: 4711}]}")
    assert reload(daemon)
    assert incidents("4711") == []
    assert daemon.records("4711", "quarantine").num_rows == 50
