from pathlib import Path

import pytest

from finitewatch.agent import memory
from finitewatch.agent.options import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("500MB", 5 * 10**8), (" 20 gib ", 20 << 30), ("1.5Ki", 1536), ("2T", 2 * 10**12)],
)
def test_a_size_may_be_spelled_as_users_type_it(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1,5GB", "lots", "1e9", "5iB", "9" * 400])
def test_what_is_no_size_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="write 500MB or 20GiB"):
        parse_size(text)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max"}, 1024 * 1000),
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": "5000",
                "job/memory.current": "4000",
                "job/memory.stat": "anon 3700\ninactive_file 300",
            },
            1300,
        ),
        (
            "3:cpu,cpuacct:/other\n2:memory:/job",
            {
                "memory/job/memory.limit_in_bytes": "5000",
                "memory/job/memory.usage_in_bytes": "5500",
                "memory/job/memory.stat": "total_inactive_file 100",
            },
            0,
        ),
    ],
    ids=["no limit", "a parent's limit", "version 1, over its limit"],
)
def test_free_memory_is_the_least_that_the_machine_and_any_control_group_has(
    tmp_path, groups, files, expected
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": groups, "proc/meminfo": "MemAvailable:   1000 kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available_bytes(tmp_path) == expected


def test_this_machine_has_some_memory_free():
    total = int(Path("/proc/meminfo").read_text().split()[1]) * 1024
    assert 0 < memory.available_bytes() <= total
