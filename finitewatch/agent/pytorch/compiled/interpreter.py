"""Runs a traced graph and its subgraphs, and reports each operator's location in the job's code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from finitewatch.agent.pytorch.compiled.graph import CopiedGraph, ModulePath, Place

# Higher-order operators that only call their graph, and the position of its first argument.
_CALL_THEIR_GRAPH = {"tag_activation_checkpoint": 1, "invoke_subgraph": 2}


class Interpreter(fx.Interpreter):  # type: ignore[misc]
    def __init__(self, graph: CopiedGraph, at_operator: Callable[[Place], None]) -> None:
        super().__init__(torch.nn.Module(), graph=graph.graph)
        self.extra_traceback = False
        self._copied, self._at_operator = graph, at_operator

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        place, name = self._copied.places[node], getattr(node.target, "__name__", "")
        args, _ = self.fetch_args_kwargs_from_env(node)
        subgraphs = [self._copied.subgraphs[id(a)] for a in args if id(a) in self._copied.subgraphs]
        if subgraphs and name in _CALL_THEIR_GRAPH:
            return self._run_subgraph(node, subgraphs[0], args[_CALL_THEIR_GRAPH[name] :])
        if subgraphs and name == "cond":
            return self._run_subgraph(node, subgraphs[not args[0]], args[3])
        if any(set(each.paths(None)) - set(place.modules) for each in subgraphs):
            place = place._replace(modules=(*place.modules, None))  # inner modules are not seen
        self._at_operator(place)
        return super().run_node(node)

    def get_attr(self, target: str, args: Any, kwargs: Any) -> Any:
        value = self._copied.attributes[target]
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    def call_module(self, target: str, args: Any, kwargs: Any) -> Any:
        raise RuntimeError(f"the module {target} is not traced, and may change the job's state")

    def _run_subgraph(self, node: fx.Node, subgraph: CopiedGraph, args: Any) -> Any:
        """Several nodes may share a subgraph, whose module paths are those of the first caller."""
        first, at_operator = self._copied.first_callers[subgraph], self._at_operator
        if first is not node:
            callers = self._copied.places[first].modules, self._copied.places[node].modules
            return Interpreter(subgraph, lambda p: at_operator(_moved(p, *callers))).run(*args)
        return Interpreter(subgraph, at_operator).run(*args)


def _moved(
    place: Place, first: tuple[ModulePath | None, ...], now: tuple[ModulePath | None, ...]
) -> Place:
    """If `blocks.2` calls what was traced for `blocks.0`, then `blocks.0.act` is `blocks.2.act`."""
    old, new = (first[-1], now[-1]) if first and now else (None, None)

    def moved(path: ModulePath | None) -> ModulePath | None:
        if path is None or old is None or new is None or old == new:
            return None
        is_inside = (path.root, path.steps[: len(old.steps)]) == old
        return ModulePath(new.root, new.steps + path.steps[len(old.steps) :]) if is_inside else None

    return place._replace(modules=(*now, *map(moved, place.modules[len(first) :])))
