"""FLOPs and bytes of PyTorch's operators, from the shapes of their inputs.

Bytes are the minimum: each input is read once and each output written once. A transcendental
function counts as one FLOP. An operator with no rule here has a cost of None, not 0.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

from finitewatch.agent.kernels.events import Operator

_TYPES = {
    "double": ("fp64", 8),
    "float": ("fp32", 4),
    "c10::Half": ("fp16", 2),
    "c10::BFloat16": ("bf16", 2),
    "c10::Float8_e4m3fn": ("fp8", 1),
    "c10::Float8_e4m3fnuz": ("fp8", 1),
    "c10::Float8_e5m2": ("fp8", 1),
    "c10::Float8_e5m2fnuz": ("fp8", 1),
}
_OTHER_SIZES = {"bool": 1, "unsigned char": 1, "int": 4, "long int": 8, "long": 8}

Shape = Sequence[int]


class Cost(NamedTuple):
    flops: int
    bytes: int
    precision: str
    shapes: tuple[Shape, ...] = ()  # of the operands, if it multiplies matrices


def rule_for(name: str) -> Callable[[Operator], Cost] | None:
    return _RULES.get(name.removeprefix("aten::").removesuffix("_"))


def cost_of(operator: Operator) -> Cost | None:
    rule = rule_for(operator.name)
    try:
        cost = rule(operator) if rule and operator.shapes else None
    except (IndexError, KeyError, TypeError, ValueError, ZeroDivisionError):
        return None  # integers, nested tensors, or a trace without the values of its arguments
    return cost if cost and cost.flops > 0 else None


def _matmul(operator: Operator, first: int = 0) -> Cost:
    """2MNK FLOPs. Adding the bias is not counted, since vendors' peak rates do not count it."""
    left, right = operator.shapes[first : first + 2]
    precision, width = _TYPES[operator.dtypes[first]]
    columns = right[-1] if len(right) > 1 else 1
    result = prod(left[:-1]) * columns
    moved = prod(left) + prod(right) + result + (prod(operator.shapes[0]) if first else 0)
    return Cost(2 * result * left[-1], moved * width, precision, (left, right))


def _convolution(operator: Operator) -> Cost:
    data, weight = operator.shapes[:2]
    stride, padding, dilation, is_transposed, extra, groups = operator.values[3:9]
    precision, width = _TYPES[operator.dtypes[0]]

    def along(values: Sequence[int], axis: int) -> int:
        return values[axis % len(values)]

    positions = 1
    for axis, (length, window) in enumerate(zip(data[2:], weight[2:], strict=True)):
        reach = along(dilation, axis) * (window - 1) + 1 - 2 * along(padding, axis)
        if is_transposed:
            positions *= (length - 1) * along(stride, axis) + reach + along(extra, axis)
        else:
            positions *= (length - reach) // along(stride, axis) + 1
    result = data[0] * (weight[1] * groups if is_transposed else weight[0]) * positions
    flops = 2 * data[0] * prod(weight) * (prod(data[2:]) if is_transposed else positions)
    return Cost(flops, (prod(data) + prod(weight) + result) * width, precision, (data, weight))


def _convolution_backward(operator: Operator) -> Cost:
    gradient, data, weight = operator.shapes[:3]
    is_transposed, wanted = operator.values[7], operator.values[10]
    precision, width = _TYPES[operator.dtypes[0]]
    products = bool(wanted[0]) + bool(wanted[1])
    forward = 2 * data[0] * prod(weight) * prod((data if is_transposed else gradient)[2:])
    moved = prod(gradient) + products * (prod(data) + prod(weight))
    return Cost(products * forward, moved * width, precision, (data, weight))


def _attention(operator: Operator, causal: int, backward: bool = False) -> Cost:
    """Counts two matrix products forward, and five backward, one of which recomputes the scores."""
    query, key, value = operator.shapes[backward : backward + 3]
    precision, width = _TYPES[operator.dtypes[backward]]
    rows, columns = query[-2], key[-2]
    scores = rows * columns
    if operator.values[causal] is True:
        side = min(rows, columns)
        scores = side * (side + 1) // 2 + (rows - side) * columns
    depth = 3 * query[-1] + 2 * value[-1] if backward else query[-1] + value[-1]
    moved = prod(query) + prod(key) + prod(value) + prod(query[:-1]) * value[-1]
    flops = 2 * prod(query[:-2]) * scores * depth
    return Cost(flops, moved * width * (1 + backward), precision, (query, key))


def _tensors(operator: Operator) -> list[tuple[Shape, int]]:
    sizes = {name: size for name, (_, size) in _TYPES.items()} | _OTHER_SIZES
    pairs = zip(operator.shapes, operator.dtypes, strict=False)
    return [(shape, sizes[dtype]) for shape, dtype in pairs if dtype in sizes]


def _per_element(operator: Operator, flops: int, writes: int = 1) -> Cost:
    precision, width = _TYPES[operator.dtypes[0]]
    tensors = _tensors(operator)
    axes = zip_longest(*(shape[::-1] for shape, _ in tensors), fillvalue=1)
    elements = prod([max(axis) if min(axis) else 0 for axis in axes])
    read = sum(prod(shape) * size for shape, size in tensors)
    return Cost(flops * elements, read + writes * elements * width, precision)


def _over_first(operator: Operator, flops: int, writes: int = 1) -> Cost:
    """For norms and reductions, whose other inputs do not broadcast against the first."""
    precision, width = _TYPES[operator.dtypes[0]]
    elements = prod(operator.shapes[0])
    read = sum(prod(shape) * size for shape, size in _tensors(operator))
    return Cost(flops * elements, read + writes * elements * width, precision)


def _each(
    rule: Callable[..., Cost], flops_by_name: dict[str, int], **options: Any
) -> dict[str, Any]:
    return {
        name: partial(rule, flops=flops, **options)
        for names, flops in flops_by_name.items()
        for name in names.split()
    }


_ATTENTION = "_scaled_dot_product_{}"
_RULES: dict[str, Callable[[Operator], Cost]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_scaled_mm"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation"), partial(_matmul, first=1)),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **{
        _ATTENTION.format(name) + suffix: partial(_attention, causal=causal, backward=bool(suffix))
        for name, positions in {
            "flash_attention": (4, 11),
            "flash_attention_for_cpu": (4, 7),
            "efficient_attention": (6, 11),
            "cudnn_attention": (6, 14),
        }.items()
        for suffix, causal in zip(("", "_backward"), positions, strict=True)
    },
    **_each(
        _over_first,
        {
            "native_layer_norm native_batch_norm native_group_norm": 7,
            "cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit": 7,
            "native_layer_norm_backward native_batch_norm_backward native_group_norm_backward": 11,
            "cudnn_batch_norm_backward miopen_batch_norm_backward": 11,
            "_fused_rms_norm _softmax_backward_data _log_softmax_backward_data": 4,
            "_fused_rms_norm_backward": 8,
            "_softmax _log_softmax": 5,
        },
    ),
    **_each(_over_first, {"sum mean": 1, "linalg_vector_norm": 2}, writes=0),
    **_each(
        _per_element,
        {
            "add sub rsub mul div neg abs sqrt rsqrt reciprocal exp log sin cos tanh pow erf": 1,
            "relu clamp clamp_min clamp_max maximum minimum threshold_backward": 1,
            "leaky_relu leaky_relu_backward native_dropout native_dropout_backward": 2,
            "addcmul addcdiv lerp sigmoid sigmoid_backward tanh_backward": 3,
            "silu": 4,
            "gelu": 5,
            "silu_backward": 8,
            "gelu_backward": 11,
        },
    ),
}
