from pathlib import Path

from finitewatch.files.importer.job_ids import default_job_ids


def ids(*paths):
    return [job_id for _, job_id in default_job_ids(list(map(Path, paths)))]


def test_a_name_of_its_own_is_the_id():
    assert ids("/a/gemm.csv.gz", "/a/MI200/pmc_perf.csv", "/a/gemm.csv.gz") == [
        "gemm",
        "MI200",
        "gemm",
    ]


def test_two_files_of_one_name_are_two_jobs():
    assert len(set(ids("/a/run/gemm.csv", "/b/run/gemm.csv"))) == 2
    [first], [second] = ids("/a/run/trace.json"), ids("/b/run/trace.json")
    assert first != second
    assert first.startswith("run-trace-")
