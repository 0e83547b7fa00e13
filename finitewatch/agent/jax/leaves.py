"""Names the arrays among a function's arguments or results, as the job's author would."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.tree_util import keystr, tree_leaves_with_path


class Leaf(NamedTuple):
    name: str  # like `encoder.Dense_0.kernel`
    path: str  # like `[0].params['encoder']['Dense_0']['kernel']`
    is_of_model: bool  # under Linen's `params`, or in an NNX object
    is_optimizer_state: bool


def leaves_of(tree: Any) -> list[Leaf]:
    leaves = []
    for outer, node in tree_leaves_with_path(tree, lambda n: _is_of_optax(n) or _is_of_nnx(n)):
        paths = [(*outer, *inner) for inner, _ in tree_leaves_with_path(node)]
        of_nnx = list(_nnx_paths(node.graphdef)) if _is_of_nnx(node) else []
        for index, path in enumerate(paths):
            keys = [keystr((key,), simple=True) for key in path]
            if len(of_nnx) == len(paths):
                keys = ["params", *of_nnx[index]]
            own = keys[keys.index("params") + 1 :] if "params" in keys else keys[:]
            while len(own) > 1 and own[0].isdigit():  # the position among the arguments
                del own[0]
            is_state = _is_of_optax(node) or "opt_state" in keys
            name = ".".join(own).removesuffix(".value")
            leaves.append(Leaf(name, keystr(path), "params" in keys, is_state))
    return leaves


def _is_of_optax(node: object) -> bool:
    return type(node).__module__.startswith("optax")


def _is_of_nnx(node: Any) -> bool:
    return type(node).__name__ == "NodeStates" and hasattr(node._graphdef, "attributes")


def _nnx_paths(graph: Any) -> Iterator[tuple[str, ...]]:
    """`nnx.jit` passes a plain list of arrays. Its graph lists nodes and attributes depth first."""
    nodes, attributes = iter(graph.nodes), iter(graph.attributes)

    def walk(path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        node = next(nodes)
        if type(node).__name__ in ("VariableDef", "ArrayRefDef"):
            yield path
        for _ in range(getattr(node, "num_attributes", 0)):
            key, attribute = next(attributes)
            if type(attribute).__name__ == "NodeAttr":
                yield from walk((*path, str(key)))
            elif type(attribute).__name__ in ("ArrayAttr", "LeafAttr"):
                yield (*path, str(key))

    return walk(())
