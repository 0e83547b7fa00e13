"""`finitewatch.watch` and `finitewatch.set_step`, and what `finitewatch run` calls in a job."""

import operator
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from finitewatch.agent.options import EVERY_STEP, Options
from finitewatch.protocol.endpoints import check_endpoint
from finitewatch.protocol.patterns import check_pattern

if TYPE_CHECKING:
    from finitewatch.agent.jax.watcher import Watcher as JaxWatcher
    from finitewatch.agent.pytorch.session import Session

_MAX_STEP = 2**47

_session: "Session | None" = None
_jax_watcher: "JaxWatcher | None" = None
_first_step: int | None = None


def attach(*, is_from_the_start: bool = True) -> "Session":
    """Patches PyTorch, once per process. `watch` attaches late, and may have missed optimizers."""
    global _session
    if _session is None:
        from finitewatch.agent.pytorch.patches.install import install
        from finitewatch.agent.pytorch.session import Session

        options = Options.from_environment(os.environ)
        _session = Session(options, is_from_the_start=is_from_the_start)
        install(_session)
    return _session


def attach_jax() -> None:
    """Patches JAX, once per process."""
    global _jax_watcher
    if _jax_watcher is None:
        from finitewatch.agent.jax.install import install

        _jax_watcher = install(Options.from_environment(os.environ))


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    endpoint: str | None = None,
    job_id: str | int | None = None,
    deep: bool | range | None = None,
    profile: bool | None = None,
    expect: str | Iterable[str] | None = None,
) -> None:
    """Watch this process's training from now on, as `finitewatch run` would.

    `optimizer` may be a list. `deep` also finds the operator and the line, in all steps or in a
    range of them, and slows those. `profile=False` records no kernels. `expect` adds patterns
    for the modules, buffers and weights that hold NaN or Inf on purpose.
    See docs/reference/watching.md.
    """
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    optimizers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [each for each in optimizers if each is not None]
    for each in optimizers:
        if not hasattr(each, "param_groups"):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(each).__name__}")
    patterns = [expect] if isinstance(expect, str) else list(expect or ())
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"expect must hold names or patterns, not {type(pattern).__name__}")
        check_pattern(pattern)
    given: dict[str, Any] = {
        "endpoint": endpoint and check_endpoint(endpoint),
        "job_id": None if job_id is None else str(job_id),
        "deep": (EVERY_STEP if deep else range(0)) if isinstance(deep, bool) else deep,
        "profile": profile,
    }
    session = attach(is_from_the_start=False)
    given["expect"] = tuple(dict.fromkeys([*session.options.expect, *patterns]))
    session.options = replace(session.options, **{k: v for k, v in given.items() if v is not None})
    for each in optimizers:
        session.add_optimizer(each)
    session.dispatch("configure", session.options, model, start=True)
    if _first_step is not None:
        set_step(_first_step)


def set_step(step: int) -> None:
    """Set the number of the step that is about to begin. Later steps count on from there.

    Does nothing in a job that is not watched.
    """
    global _first_step
    step = operator.index(step)
    if not 0 <= step <= _MAX_STEP:
        raise ValueError(f"step must be from 0 to 2**47, not {step}")
    _first_step = step if _session is None else None
    if _session is not None:
        _session.dispatch("set_step", step, start=True)
    if _jax_watcher is not None:
        _jax_watcher.set_step(step)
