"""Jobs that end in different ways. Only `too_large` needs PyTorch."""

import os
import signal
import sys

import finitewatch


def report():
    client = finitewatch.Client()
    client.send({"kernel": "k", "duration_ns": [9, 11], "hits": [0, 1], "misses": [0, 3]})
    assert client.flush(60)
    return client


def healthy():
    report()


def runs_out_of_memory():
    report()
    bytearray(1 << 60)


def too_large():
    import torch

    torch.nn.Linear(2, 2)(torch.ones(2))
    torch.empty(1 << 60, dtype=torch.uint8)


def killed():
    report()
    os.kill(os.getpid(), signal.SIGKILL)


def exits():
    report()
    sys.exit(3)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
