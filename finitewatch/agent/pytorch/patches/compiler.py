"""Wraps each function that a torch.compile backend returns. The compiler never sees the wrapper."""

import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from finitewatch.agent.pytorch.session import Session
from finitewatch.agent.pytorch.wrapping import when_imported, wrap
from finitewatch.agent.steps import blind_spots

_log = logging.getLogger("finitewatch")


def patch_compiler(session: Session) -> None:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    if "stats" in counters and counters["stats"]["unique_graphs"]:
        session.note_doubt(blind_spots.COMPILED_UNSEEN)

    def patch(module: ModuleType) -> None:
        try:
            _patch_backends(session, module.OutputGraph)
        except AttributeError as error:  # this runs inside an import of the job's
            session.note_doubt(f"this PyTorch's compiled code is not watched: {error}")

    when_imported("torch._dynamo.output_graph", patch)


def _patch_backends(session: Session, output_graph: Any) -> None:
    original = output_graph.call_user_compiler

    @wrap(output_graph, "call_user_compiler")
    def _(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        graph = None
        try:
            from finitewatch.agent.pytorch.compiled.graph import CompiledGraph

            if self.package is not None:  # what the backend returns is going to be serialised
                session.note_doubt(blind_spots.COMPILED_UNSEEN)
            elif not (self.export or torch.compiler.is_exporting()):
                graph = CompiledGraph(module, self.root_tx.f_code)  # before the backend changes it
        except Exception as error:
            _log.debug("finitewatch could not copy a graph", exc_info=True)
            session.note_doubt(f"a compiled graph is not watched: {error!r:.200}")
        compiled = original(self, module, *args, **kwargs)
        return compiled if graph is None else _watched(session, graph, compiled)


def _watched(session: Session, graph: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    def watched(*args: Any, **kwargs: Any) -> Any:
        call = session.dispatch("enter_graph", graph, args, start=bool(graph.roots))
        if call is None:
            return compiled(*args, **kwargs)
        try:
            outputs = compiled(*args, **kwargs)
        except BaseException:
            session.dispatch("unwind_graph", call)
            raise
        session.dispatch("leave_graph", call, args, outputs)
        return outputs

    return watched
