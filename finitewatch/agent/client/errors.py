"""Names the exception that ends a job. Its message is not sent, since it may quote job data."""

import re
import sys

from finitewatch.protocol.exit_codes import OUT_OF_MEMORY
from finitewatch.protocol.limits import MAX_NAME_CHARS

# PyTorch on a CPU, cuBLAS and JAX raise general exceptions when memory runs out.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|ALLOC_FAILED|RESOURCE_EXHAUSTED", re.I
)


def uncaught_error() -> Exception | None:
    """The exception of which this process is dying, when called at exit."""
    error = getattr(sys, "last_value", None)
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    return error if isinstance(error, Exception) and not is_interactive else None


def error_name(error: BaseException | None) -> str | None:
    """None if `error` is no failure."""
    if not (isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code)):
        return None
    texts = (each for each in error.args if isinstance(each, str))
    if isinstance(error, MemoryError) or any(map(_NO_MEMORY.search, texts)):
        return OUT_OF_MEMORY
    return type(error).__name__[:MAX_NAME_CHARS] or None
