"""A copy of a graph that Dynamo has traced: its operators, with their modules and source lines."""

import ast
import contextlib
import copy
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from finitewatch.agent.pytorch import frames
from finitewatch.agent.pytorch.readable import local
from finitewatch.agent.pytorch.tracer import storage_of
from finitewatch.agent.steps.frame_variables import variables_of

# Dynamo names a module by how the frame reaches it, as in `L['self'].blocks.0.gate`.
_ROOT = re.compile(r"([LG])\['([^']+)'\]")
_STEP = re.compile(r"\.([^.\[]+)|\[(-?\d+|'[^']*')\]")
_GETATTR = re.compile(r"getattr\(([^()]*), '([^']*)'\)")
_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in ', re.MULTILINE)
_TAKING_GRADIENTS = ("_autograd_grad", "grad")
_OF_A_MODULE = ("._parameters[", "._buffers[")

Root = tuple[str, str]  # L for a local variable or G for a global one, and its name


class ModulePath(NamedTuple):
    root: Root
    steps: tuple[tuple[bool, Any], ...]  # whether each is an attribute, and its name or key

    def follow(self, roots: Mapping[Root, object]) -> nn.Module | None:
        """Finds the module for one call, since one graph serves all blocks of the same class."""
        try:
            value: Any = roots[self.root]
            for is_attribute, key in self.steps:
                value = getattr(value, key) if is_attribute else operator.getitem(value, key)
        except (AttributeError, LookupError, TypeError):
            return None
        return value if isinstance(value, nn.Module) else None


class Place(NamedTuple):
    """An operator's location in the job's code."""

    modules: tuple[ModulePath | None, ...]  # outermost first; None for one that has no path
    file: str | None
    line: int | None


class Models(NamedTuple):
    roots: dict[Root, object]
    modules: list[nn.Module]  # those that the graph's own code calls


class CopiedGraph:
    """A copy without the fake tensors that the original graph keeps alive."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.graph = copy.deepcopy(module.graph)
        self.places: dict[fx.Node, Place] = {}
        self.attributes: dict[str, Any] = {}
        self.subgraphs: dict[int, CopiedGraph] = {}  # by the id of their module
        self.first_callers: dict[CopiedGraph, fx.Node] = {}
        for node in self.graph.nodes:
            self.places[node], node.meta = _place(node.meta), {}
            if node.op == "get_attr":
                value = self.attributes[node.target] = operator.attrgetter(node.target)(module)
                if isinstance(value, fx.GraphModule) and id(value) not in self.subgraphs:
                    self.subgraphs[id(value)] = CopiedGraph(value)
            for given in node.all_input_nodes:
                value = self.attributes[given.target] if given.op == "get_attr" else None
                if subgraph := self.subgraphs.get(id(value)):
                    self.first_callers.setdefault(subgraph, node)

    def paths(self, depth: int | None) -> list[ModulePath]:
        own = [path for place in self.places.values() for path in place.modules[:depth] if path]
        return own + [path for each in self.subgraphs.values() for path in each.paths(depth)]


class CompiledGraph(CopiedGraph):
    def __init__(self, module: fx.GraphModule, code: CodeType) -> None:
        super().__init__(module)
        self._function = code.co_filename, code.co_name  # identifies the calling frame
        self.roots = {path.root for path in self.paths(None)}
        # A variable may hold several models, so keep one path for each distinct first step.
        self._paths = list({(p.root, p.steps[:1]): p for p in self.paths(1)}.values())
        self.data: dict[int, str] = {}  # the inputs that no module owns, and their names
        self.mutated: list[int] = []
        names = {getattr(node.target, "__name__", "") for node in self.graph.nodes}
        self.takes_gradients = not names.isdisjoint(_TAKING_GRADIENTS)
        self.weights: list[int] = []  # the inputs that `torch.func.grad` differentiates by
        self.param_groups: list[dict[str, Any]] = []
        differentiated, written = _differentiated(module.graph), _written(module.graph)
        has_parameters = False
        for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
            argument, example = node.meta.get("grapharg"), node.meta.get("example_value")
            if not isinstance(example, torch.Tensor):
                continue
            name = argument.source.name if argument and argument.source else node.name
            is_number = argument and argument.pass_arg_as_tensor
            has_parameters |= _OF_A_MODULE[0] in name
            if node in differentiated:
                self.weights.append(index)
            if not (is_number or any(mark in name for mark in _OF_A_MODULE)):
                self.data[index] = _ROOT.sub(r"\2", name)
            if _storage(example) in written or (not example.is_inference() and example._version):
                self.mutated.append(index)
        # A graph that updates the weights may return only a finite loss, so read its weights too.
        self.updated = self.mutated if self.takes_gradients else []
        # If the model has parameters, differentiated inputs are data, as in a physics-informed net.
        self.weights = [] if has_parameters else self.weights
        self.data = {index: name for index, name in self.data.items() if index not in self.weights}
        # The invalid values seen in healthy steps, which must not trigger a rerun.
        self.has_masks = False
        self.invalid_phases: set[str] = set()
        self.harmless: set[tuple[str, str | None, int | None]] = set()  # operator, file and line

    def with_updated(self, outputs: Any, args: Sequence[Any]) -> Any:
        """The call's outputs, followed by the inputs that it has updated."""
        return (*outputs, *(args[i].detach() for i in self.updated)) if self.updated else outputs

    @contextlib.contextmanager
    def showing_weights(self, args: Sequence[Any]) -> Iterator[None]:
        """Lets `WeightProbes` read weights that no module holds, as if from an optimizer."""
        self.param_groups = [{"params": [args[index] for index in self.weights]}]
        try:
            yield
        finally:
            self.param_groups = []

    def models(self) -> Models:
        """Looks up the graph's modules in the frame that is calling the graph."""
        frame = frames.find(*self._function) if self.roots else None
        if frame is None:
            return Models({}, [])
        is_local = any(scope == "L" for scope, _ in self.roots)
        scopes = {"L": variables_of(frame) if is_local else {}, "G": frame.f_globals}
        roots = {(scope, name): scopes[scope].get(name) for scope, name in self.roots}
        modules = (path.follow(roots) for path in self._paths)
        return Models(roots, [module for module in modules if module is not None])


def _differentiated(graph: fx.Graph) -> set[fx.Node]:
    found = set()
    for node in graph.nodes:
        if getattr(node.target, "__name__", "") == "_set_tensor_requires_grad":
            while node.op != "placeholder" and node.all_input_nodes:
                node = node.all_input_nodes[0]
            found.add(node)
    return found


def _written(graph: fx.Graph) -> set[int]:
    """Storages that the graph writes. `.data` and `_foreach` writes leave the version unchanged."""
    targets: list[fx.Node] = []
    for node in graph.nodes:
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        if re.fullmatch(r"\w*[^_]_", name) and name not in ("requires_grad_", "and_", "or_"):
            fx.map_arg(node.args if name.startswith("_fused") else node.args[:1], targets.append)
    examples = (each.meta.get("example_value") for each in targets)
    return {_storage(each) for each in examples if isinstance(each, torch.Tensor)}


def _storage(example: torch.Tensor) -> int:
    return storage_of(local(example))


def _place(meta: Mapping[str, Any]) -> Place:
    modules = tuple(_parse(name) for name, _ in meta.get("nn_module_stack", {}).values())
    lines = _FRAME.findall(meta.get("stack_trace") or "")
    file, line = next((each for each in reversed(lines) if frames.is_of_job(each[0])), (None, 0))
    return Place(modules, file, int(line) or None)


def _parse(name: str) -> ModulePath | None:
    while _GETATTR.search(name):
        name = _GETATTR.sub(r"\1.\2", name)
    if (root := _ROOT.match(name)) is None:
        return None
    steps = list(_STEP.finditer(name, root.end()))
    if root[0] + "".join(step[0] for step in steps) != name:
        return None
    keys = ((bool(step[1]), step[1] or ast.literal_eval(step[2])) for step in steps)
    return ModulePath((root[1], root[2]), tuple(keys))
