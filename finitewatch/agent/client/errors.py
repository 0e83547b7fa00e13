"""Names the exception that ends a job. Its message is not sent, since it may quote job data."""

import re
import sys

from finitewatch.protocol.exit_codes import LOST_PEER, OUT_OF_MEMORY
from finitewatch.protocol.limits import MAX_NAME_CHARS

# PyTorch on a CPU, cuBLAS and JAX raise general exceptions when memory runs out.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|ALLOC_FAILED|RESOURCE_EXHAUSTED", re.I
)
# Gloo, NCCL, PyTorch's store and JAX's coordinator, when another rank has died or hangs.
_NO_PEER = re.compile(
    r"Connection (closed|reset) by peer|gloo.*(Timed out|Broken pipe)|ncclRemoteError"
    r"|NCCL communicator was aborted|collective operation timeout|coordination service"
)
_PEER_ERRORS = ("DistBackendError", "DistNetworkError", "DistStoreError")


def uncaught_error() -> Exception | None:
    """The exception of which this process is dying, when called at exit."""
    leaving = sys.exception()
    if isinstance(leaving, SystemExit) and leaving.code:  # as a worker of `mp.spawn` fails
        return leaving.__context__ if isinstance(leaving.__context__, Exception) else None
    error = getattr(sys, "last_value", None)
    if not isinstance(error, Exception) or hasattr(sys, "ps1") or "ipykernel" in sys.modules:
        return None
    # pytest sets `last_value` too, to an exception that did not reach the outermost frame.
    return None if error.__traceback__ and error.__traceback__.tb_frame.f_back else error


def error_name(error: BaseException | None) -> str | None:
    """None if `error` is no failure."""
    if not (isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code)):
        return None
    texts = [each for each in error.args if isinstance(each, str)]
    if isinstance(error, MemoryError) or any(map(_NO_MEMORY.search, texts)):
        return OUT_OF_MEMORY
    is_general = isinstance(error, RuntimeError)
    if type(error).__name__ in _PEER_ERRORS or (is_general and any(map(_NO_PEER.search, texts))):
        return LOST_PEER
    return type(error).__name__[:MAX_NAME_CHARS] or None
