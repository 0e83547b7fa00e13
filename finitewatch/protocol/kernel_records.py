"""The columns of a kernel record that have a built-in meaning."""

KERNEL = "kernel"
DURATION = "duration_ns"
FLOPS = "flops"
PRECISION = "precision"
FLOPS_SOURCE = "flops_source"
BYTES_SOURCE = "bytes_source"
TIME_SOURCE = "time_source"
DISPATCH = "Dispatch_ID"  # a launch's number in a profiler's file

TEXT_COLUMNS = (KERNEL, PRECISION, FLOPS_SOURCE, BYTES_SOURCE, TIME_SOURCE)

LEVELS = ("dram", "l2", "l1", "lds")
BYTES = {level: f"{level}_bytes" for level in LEVELS}

# Most trustworthy first.
QUANTITY_SOURCES = ("measured", "estimated", "declared")
TIME_SOURCES = ("device", "host")
ALLOWED_TEXT = {
    FLOPS_SOURCE: QUANTITY_SOURCES,
    BYTES_SOURCE: QUANTITY_SOURCES,
    TIME_SOURCE: TIME_SOURCES,
}

_FORMATS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp6", "fp4")
PRECISIONS = (*_FORMATS, *(f"matrix_{name}" for name in _FORMATS))
FLOPS_BY_PRECISION = {precision: f"flops_{precision}" for precision in PRECISIONS}

# What a roofline is made of.
QUANTITIES = (DURATION, FLOPS, *BYTES.values(), *FLOPS_BY_PRECISION.values())

# A variable: the number of passes that rocprof-compute kept in files of their own.
PASS_FILES = "pass_files"
ACCUMULATOR = "SQ_ACCUM_PREV_HIRES"


def of_pass(level: str, counter: str) -> str:
    """The column for a counter in the pass file `level`, such as SQ_LEVEL_WAVES.csv.

    The accumulator gets the name that rocprof-compute's releases of 2026 give it.
    """
    return f"{level}_ACCUM" if counter == ACCUMULATOR else f"{level}.{counter}"


def is_reserved(name: str) -> bool:
    """The daemon's own columns start with `_`, and Polars reads `*` and `^...` as patterns."""
    return name in ("", "*") or name.startswith(("_", "^"))
