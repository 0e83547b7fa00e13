"""The columns of a kernel record that have a built-in meaning."""

KERNEL = "kernel"
DURATION = "duration_ns"
FLOPS = "flops"
PRECISION = "precision"
FLOPS_SOURCE = "flops_source"
BYTES_SOURCE = "bytes_source"
TIME_SOURCE = "time_source"
DISPATCH = "Dispatch_ID"  # a launch's number in a profiler's file
# How many launches the record stands for. Its other values are then means per launch. The name is
# a reserved one, so that no sender's counter takes on this meaning.
LAUNCHES = "_launches"
MAX_LAUNCHES = 2**40
DEVIATION = "duration_std_ns"  # the standard deviation among those launches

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

# The part of `duration_ns` during which a sampler measured this kernel alone.
MEASURED_TIME = "measured_ns"
# Used only for a kernel that has no `dram_bytes`, so that estimates never mix with measurements.
ESTIMATED_BYTES = "estimated_dram_bytes"
PIPE_USE = {
    pipe: f"{counter}_realtime.avg.pct_of_peak_sustained_elapsed"
    for pipe, counter in (
        ("tensor", "sm__pipe_tensor_cycles_active"),
        ("fma", "sm__inst_executed_pipe_fma"),
        ("fp64", "sm__pipe_fp64_cycles_active"),
    )
}
ROOFLINE_COLUMNS = (*QUANTITIES, MEASURED_TIME, ESTIMATED_BYTES, *PIPE_USE.values())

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
