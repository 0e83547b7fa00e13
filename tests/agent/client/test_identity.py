import pytest

from finitewatch.agent.client.identity import launcher_fields

POD = {"KUBERNETES_SERVICE_HOST": "cluster"}


@pytest.mark.parametrize(
    ("environ", "hostname", "expected"),
    [
        ({}, "box", ("box-42", 0, "box", None)),
        ({"TORCHELASTIC_RUN_ID": "none", "RANK": "3"}, "box", ("box-42", 0, "box", 3)),
        (
            {"TORCHELASTIC_RUN_ID": "r", "TORCHELASTIC_RESTART_COUNT": "2"},
            "box",
            ("r", 2, "box", None),
        ),
        (
            {
                "SLURM_JOB_ID": "4711",
                "SLURM_RESTART_COUNT": "1",
                "SLURMD_NODENAME": "gpu7",
                "SLURM_PROCID": "1",
                "TORCHELASTIC_RUN_ID": "r",
                "RANK": "9",
            },
            "box",
            ("4711", 1000, "gpu7", 9),
        ),
        (POD | {"JOB_COMPLETION_INDEX": "2", "NODE_NAME": "n"}, "train-2", ("train", 0, "n", 2)),
        (POD, "llm-worker-5", ("llm", 0, "llm-worker-5", None)),
        (POD | {"JOB_NAME": "llm"}, "pod", ("llm", 0, "pod", None)),
        ({"JOB_NAME": "jenkins", "RANK": "-1"}, "box", ("box-42", 0, "box", None)),
        ({"FINITEWATCH_JOB_ID": "a/b", "SLURM_JOB_ID": "1"}, "box", ("a/b", 0, "box", None)),
    ],
)
def test_job_attempt_node_and_rank_come_from_the_launcher(environ, hostname, expected):
    assert tuple(launcher_fields(environ, hostname, 42).values()) == expected
