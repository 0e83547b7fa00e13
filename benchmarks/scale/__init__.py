"""One daemon's speed, delay and memory, beside other ways of doing its work."""

import os

os.environ.setdefault("POLARS_MAX_THREADS", "1")  # for the stages alone, as in the daemon
