import gc
import importlib.util
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Seeded, so that a run can be repeated. HYPOTHESIS_PROFILE=thorough searches further, at random.
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# As in the commands: idle threads spin, and collections walk the many objects of formulas.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # skips Inductor's trial compilations

pytest.register_assert_rewrite("tests.rig")  # so that their failures show the values

ROOT = Path(__file__).parent.parent
# These folders run first, so that no worker is left alone with a long file at the end.
_SLOW_FOLDERS = ("cluster", "deploy", "end_to_end", "jax", "launch", "pytorch")
_SLOW_FIXTURES = {"captures", "daemon", "program", "serve"}
_NEEDS_TORCH = "needs PyTorch; CONTRIBUTING.md says how to install it"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="also run the tests that need a GPU")
    parser.addoption("--thorough", action="store_true", help="also run the costly variations")
    parser.addoption("--quick", action="store_true", help="run only the unit tests")


def pytest_collection_modifyitems(config, items):
    for item in items if importlib.util.find_spec("torch") is None else ():
        if "torch" in _marks(item) or "forks" in item.fixturenames:
            item.add_marker(pytest.mark.skip(_NEEDS_TORCH))
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(config, item)])
    items[:] = [item for item in items if _is_wanted(config, item)]
    items.sort(key=lambda item: item.path.parent.name not in _SLOW_FOLDERS)


def _is_wanted(config, item):
    if "gpu" in _marks(item):
        return config.getoption("--gpu")
    if "thorough" in _marks(item):
        return config.getoption("--thorough")
    return not config.getoption("--quick") or not (
        item.path.parent.name in _SLOW_FOLDERS
        or _SLOW_FIXTURES.intersection(item.fixturenames)
        or "slow" in _marks(item)
    )


def _marks(item):
    return {mark.name for mark in item.iter_markers()}


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A test file that imports PyTorch is skipped where that is not installed."""
    report = yield
    if report.failed and "No module named 'torch'" in str(report.longrepr):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, _NEEDS_TORCH)
    return _unless_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _unless_skipped_in_ci((yield))


def _unless_skipped_in_ci(report):
    """CI installs everything, so a skip there is a fault."""
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"a test may not skip in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for name in list(os.environ):
        if name.startswith(("FINITEWATCH_", "SLURM", "TORCHELASTIC_", "KUBERNETES_", "NODE_NAME")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def captures():
    folder = ROOT.parent / "shared" / "captures"
    if not folder.is_dir():
        pytest.skip("needs the vendor captures in ../shared/captures")
    return folder


@pytest.fixture(scope="session")
def training():
    folder = ROOT.parent / "shared" / "training"
    if not folder.is_dir():
        pytest.skip("needs the training scripts in ../shared/training")
    return folder


@pytest.fixture(scope="session")
def forks():
    from tests.rig.fork_server import ForkServer

    server = ForkServer()
    yield server
    server.close()


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """One real daemon for all the tests of a file."""
    from tests.rig.daemon_process import DaemonProcess

    process = DaemonProcess(tmp_path_factory.mktemp("daemon")).start()
    yield process
    process.kill()


@pytest.fixture(scope="session")
def program():
    def find(name):
        return shutil.which(name) or pytest.skip(f"needs {name} on the PATH")

    return find


@pytest.fixture(scope="session")
def cuda_headers(program):
    from tests.rig.nvidia import cuda_folder

    program("cc")
    return cuda_folder() or pytest.skip("needs NVIDIA's headers, from the `test` extra")


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory, cuda_headers):
    from finitewatch.agent.kernels.stream.library import why_missing
    from tests.rig.nvidia import StandIn

    if cause := why_missing():
        pytest.skip(cause)
    return StandIn(tmp_path_factory.mktemp("nvidia"))


@pytest.fixture(scope="module")
def nats(tmp_path_factory, program):
    from tests.rig.cluster import Nats

    with closing(Nats(tmp_path_factory.mktemp("nats"), program("nats-server"))) as servers:
        yield servers.start()


@pytest.fixture
def cluster(tmp_path, nats):
    from tests.rig.cluster import Cluster

    with closing(Cluster(tmp_path, nats)) as members:
        yield members


@pytest.fixture
def monitoring(tmp_path, program):
    from tests.rig.monitoring import Monitoring

    with closing(Monitoring(tmp_path, program)) as started:
        yield started


@pytest.fixture
def serve(tmp_path):
    """Starts real daemons, as processes, and ends them after the test."""
    from tests.rig.daemon_process import DaemonProcess

    started = []

    def start(**options):
        started.append(DaemonProcess(tmp_path, **options))
        return started[-1].start()

    yield start
    for daemon in started:
        daemon.kill()
