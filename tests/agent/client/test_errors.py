import subprocess
import sys

import pytest

from finitewatch.agent.client.errors import error_name

REPORT = """
import atexit, sys
from finitewatch.agent.client.errors import uncaught_error
def report():
    print(type(uncaught_error()).__name__)
def fail():
    raise KeyError
"""
CAUGHT = """
def run_test():
    try:
        fail()
    except KeyError as error:
        sys.last_value = error
atexit.register(report)
run_test()
"""
AS_A_WORKER = """
try:
    try:
        fail()
    except KeyError:
        sys.exit(1)
finally:
    report()
"""


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("atexit.register(report); fail()", "KeyError"),
        (CAUGHT, "NoneType"),
        (AS_A_WORKER, "KeyError"),
    ],
    ids=["uncaught", "kept by a test runner", "turned into an exit code"],
)
def test_only_the_exception_that_ends_a_process_is_found(script, name):
    done = subprocess.run([sys.executable, "-c", REPORT + script], capture_output=True, text=True)
    assert done.stdout.strip() == name


def test_an_exception_is_named_for_what_it_says_of_memory_or_of_another_rank():
    gloo = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242"
    errors = [RuntimeError(gloo), RuntimeError("CUDA out of memory"), RuntimeError("shapes differ")]
    errors.append(ConnectionResetError(104, "Connection reset by peer"))  # of a download
    assert list(map(error_name, errors)) == [
        *("CommunicationError", "OutOfMemoryError", "RuntimeError", "ConnectionResetError")
    ]
