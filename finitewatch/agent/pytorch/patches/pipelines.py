"""Reports the events of `torch.distributed.pipelining`, so that all stages number steps alike.

A schedule interleaves the passes of its micro-batches in any order, and its first step also runs
the model on dummy values to infer the shapes.
"""

from types import ModuleType
from typing import Any

from finitewatch.agent.pytorch.session import Session
from finitewatch.agent.pytorch.wrapping import when_imported, wrap

# The watcher's event for each class and method. It gets True before the call and False after.
_EVENTS = {
    "schedules": {
        ("PipelineScheduleSingle", "step"): "in_schedule",
        ("PipelineScheduleMulti", "step"): "in_schedule",
    },
    "stage": {
        ("PipelineStage", "_prepare_forward_infra"): "in_shape_inference",
        ("PipelineStage", "_prepare_backward_infra"): "in_shape_inference",
        ("_PipelineStageBase", "backward_one_chunk"): "training.in_stage_backward",
        ("_PipelineStageBase", "backward_weight_one_chunk"): "training.in_stage_backward",
    },
}


def patch_pipelines(session: Session) -> None:
    def patch(module: ModuleType) -> None:
        for (kind, method), event in _EVENTS[module.__name__.rpartition(".")[2]].items():
            if hasattr(owner := getattr(module, kind, None), method):
                _dispatch_around(session, owner, method, event)

    for name in _EVENTS:
        when_imported(f"torch.distributed.pipelining.{name}", patch)


def _dispatch_around(session: Session, owner: Any, method: str, event: str) -> None:
    original = getattr(owner, method)

    @wrap(owner, method)
    def _(*args: Any, **kwargs: Any) -> Any:
        session.dispatch(event, True, start=True)
        try:
            return original(*args, **kwargs)
        finally:
            session.dispatch(event, False)
