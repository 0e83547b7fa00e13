import pytest

from tests.rig.fork_server import ForkServer


@pytest.fixture(scope="session")
def forks():
    server = ForkServer()
    yield server
    server.close()
