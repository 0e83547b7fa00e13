import time


def eventually(probe, seconds=30):
    """The first true result of `probe`. The limit is for a hung test, and measures nothing."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
