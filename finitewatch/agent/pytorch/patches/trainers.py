"""Takes the step's number from Hugging Face's and Lightning's trainers, which keep it on resume."""

from types import ModuleType
from typing import Any

from finitewatch.agent.pytorch.session import Session
from finitewatch.agent.pytorch.wrapping import when_imported, wrap


def patch_trainers(session: Session) -> None:
    def report(holder: Any, *, is_inside: bool) -> None:
        if type(step := getattr(holder, "global_step", None)) is int:
            session.dispatch("at_trainer_step", step, is_inside, start=True)

    def patch_callback(handler: Any, name: str, *, is_inside: bool) -> None:
        original = getattr(handler, name)

        @wrap(handler, name)
        def _(self: Any, args: Any, state: Any, *more: Any, **kwargs: Any) -> Any:
            report(state, is_inside=is_inside)
            return original(self, args, state, *more, **kwargs)

    def patch_hugging_face(module: ModuleType) -> None:
        handler = getattr(module, "CallbackHandler", None)
        for name in ("on_train_begin", "on_step_begin", "on_step_end"):
            if hasattr(handler, name):
                patch_callback(handler, name, is_inside=name == "on_step_begin")

    def patch_lightning(module: ModuleType) -> None:
        loop = getattr(module, "_TrainingEpochLoop", None)
        if (original := getattr(loop, "advance", None)) is None:
            return

        @wrap(loop, "advance")
        def _(self: Any, *args: Any, **kwargs: Any) -> Any:
            report(self, is_inside=True)
            try:
                return original(self, *args, **kwargs)
            finally:
                report(self, is_inside=False)

    when_imported("transformers.trainer_callback", patch_hugging_face)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.loops.training_epoch_loop", patch_lightning)
