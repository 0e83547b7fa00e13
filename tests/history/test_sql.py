import math

import pytest

from finitewatch.history.sql import QueryError
from tests.history.folder import Folder
from tests.rig.commands import as_json, invoke, refusal


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("history"))
    wide = {f"a_counter_with_a_long_name_{index}": 10**15 + index for index in range(20)}
    folder.send({"kernel": "the_kernel", "flops": math.nan} | wide)
    folder.commit()
    return folder


def contents(*folders):
    return {
        path: path.read_bytes() for each in folders for path in each.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize(
    "sql",
    [
        "FROM read_text('{own}/schema.sql')",
        "FROM '{own}/table.csv'",
        "FROM glob('{own}/*')",
        "FROM records, read_text('{data}/manifest.json')",
        "FROM records, read_text('/proc/self/fd/1')",
        "FROM records, read_text('/proc/self/fd/*/manifest.json')",
        "IMPORT DATABASE '{own}'",
        "PRAGMA import_database('{own}')",
        "COPY records TO '{own}/copy.csv'",
        "COPY records TO '{data}/{file}'",
        "SELECT 1; COPY records TO '{own}/copy.csv'",
        "EXPLAIN ANALYZE COPY records TO '{own}/copy.csv'",
        "FROM query('COPY (SELECT 1) TO ''{own}/copy.csv''')",
        "FROM enable_logging(storage = 'file', storage_path = '{own}/log.csv')",
        "FROM enable_profiling(format = 'json', save_location = '{own}/profile.json')",
        "ATTACH '{own}/new.db'",
        "SET enable_external_access = true",
        "DELETE FROM records",
        "",
    ],
)
def test_a_statement_writes_no_file_and_reads_none_but_historys(folder, tmp_path, sql):
    for name in ("schema.sql", "load.sql", "table.csv"):
        (tmp_path / name).write_text("private private private\n")
    before = contents(tmp_path, folder.path)
    with pytest.raises(QueryError) as refused:
        folder.select(sql.format(own=tmp_path, data=folder.path, file=folder.files[0].path))
    assert "private" not in str(refused.value)
    assert contents(tmp_path, folder.path) == before


@pytest.mark.parametrize(
    "sql",
    [
        'SELECT count(*) FROM main."Records"',
        "WITH mine AS (FROM records) SELECT count(*) FROM mine JOIN jobs USING (job_id)",
        "SELECT count(*) FROM jobs, query_table('records')",
        "SELECT (SELECT count(*) FROM quarantine) FROM jobs; -- and a comment",
        "SELECT nan FROM (PIVOT (SELECT kind FROM quarantine) ON kind IN ('nan'))",
    ],
)
def test_a_table_is_found_however_the_statement_names_it(folder, sql):
    assert folder.select(sql) == [(1,)]


def test_json_holds_every_kind_of_value(folder):
    sql = """SELECT value, [1 / 0, 1] AS list, {'x': value} AS struct, received_at,
        1.5 AS x, 2 AS x, INTERVAL 90 SECONDS AS span, 'hi'::BLOB AS bytes,
        (2::HUGEINT << 64) AS big FROM quarantine"""
    assert as_json("query", "--data-dir", folder.path, sql)["rows"] == [
        {"value": None, "list": [None, 1], "struct": {"x": None}, "x": 1.5, "x_": 2}
        | {"received_at": "2027-01-15T08:00:00Z", "span": 90, "bytes": "aGk=", "big": 2**65}
    ]


def test_a_table_wider_than_the_terminal_keeps_every_column_and_digit(folder):
    header, _, row = invoke("query", "--data-dir", folder.path, "FROM records").stdout.splitlines()
    assert {"job_id", "a_counter_with_a_long_name_19"} <= set(header.split())
    assert {"job", "the_kernel", *(str(10**15 + index) for index in range(20))} <= set(row.split())


def test_a_table_says_when_it_shows_only_the_first_rows(folder):
    many = invoke("query", "--data-dir", folder.path, "FROM range(5000)")
    assert len(many.stdout.splitlines()) == 1002 and "first 1,000 rows" in many.stderr
    none = invoke("query", "--data-dir", folder.path, "SELECT job_id FROM tensors")
    assert (none.stdout.split()[0], none.stderr) == ("job_id", "0 rows\n")


def test_a_mistake_is_named(folder, tmp_path):
    def said(sql, path=folder.path):
        return refusal("query", "--data-dir", path, sql)

    assert "The tables are records," in said("FROM record")
    assert "syntax error" in said("SELEC 1")
    assert "no daemon's data folder" in said("SELECT 1", tmp_path)
    assert "--since: 'yesterday' is no time" in refusal("explain", "job", "--since", "yesterday")
