"""The messages that tell the user what is not watched, and why an origin is uncertain."""

COMPILED_UNSEEN = "code that was compiled before watching began, or ahead of time, is not watched"
SCRIPTED = "modules inside TorchScript are not watched; what enters and leaves them is"
FLATTENED = "modules inside an exported or traced graph are not watched; the whole graph is"
COMPILED_AUTOGRAD = "under compiled autograd, only the weights' gradients are watched"
GRAPH_UNSEEN = "a CUDA graph that was captured before watching began is not watched"
GRAPH_PARTIAL = "some tensors inside a CUDA graph are not watched"
THREADED = "modules that run on other threads than the training loop's are not watched"
OTHER_DEVICE = "only tensors on the CPU and on CUDA or ROCm devices are watched"
TOO_MANY_ITEMS = "a module took or returned so many nested items that not all are watched"
PMAP = "functions under jax.pmap are not watched"
SEVERAL_PROCESSES = "JAX arrays that span several processes are not watched"
DEVICE_FAILED = "the GPU failed, and took the last counts with it; --deep reads them in time"

# Why an origin is uncertain.
NOT_RERUN = "it began inside compiled code, which was not run again"
NOT_REPEATED = (
    "it began inside compiled code, and did not recur when that ran eagerly. It may depend on "
    "random numbers or on the compiler's rounding, or it was transient"
)
AFTER_COLLECTIVE = (
    "compiled code was run again on this rank alone, with stand-ins for other ranks' values"
)
OTHER_RANDOM_NUMBERS = (
    "it began inside compiled code, at a place that depends on random numbers. The job drew "
    "other ones than the rerun"
)
OTHER_ROUNDING = (
    "it began inside compiled code. A fused kernel may not have had this float16 overflow, and "
    "without it the code goes wrong at another place"
)
NOT_CONFIRMED = "compiled code was run again, but there was no time to confirm the result"
INPUTS_CHANGED = "compiled code was run again after it had overwritten some of its inputs"
UNNAMED_MODULE = "it began inside compiled code, in a module whose name is not known"
AFTER_BAD_CALL = "a call outside training had just returned NaN or +Inf, and may be the source"
OVERWRITTEN = "an earlier tensor of the call was invalid too, but may have been overwritten since"
NOT_KEPT = "the call's tensors were too large to keep, and another thread's call was being watched"
UPDATE_UNSEEN = "the weights were updated outside any jitted function"
READ_LATE = "the gradients were read only after the job had changed them, as in clipping"
WRITTEN_UNSEEN = "the weight was written through `.data`, perhaps in an earlier step"


def not_rerun(reason: object) -> str:
    return f"{NOT_RERUN}: {reason}"
