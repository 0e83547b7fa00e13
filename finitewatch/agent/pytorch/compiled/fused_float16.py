"""Imitates a fused float16 kernel, in which only the stored results can overflow.

Inductor keeps the results of elementwise operators and reductions in float32. So `x * x / 4096` can
be finite in compiled code and infinite in eager code.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from finitewatch.agent.pytorch.tracer import storage_of

_FUSED = {torch.Tag.pointwise, torch.Tag.reduction}


class FusedFloat16:
    def __init__(self) -> None:
        # By storage, each result that overflowed, and its values in float32.
        self._exact: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if func._schema.is_mutable:
            for tensor in given[:1]:
                self._exact.pop(storage_of(tensor), None)
            return result
        is_fused = func is torch.ops.aten._to_copy.default or not _FUSED.isdisjoint(func.tags)
        if not (is_fused and isinstance(result, torch.Tensor) and result.is_floating_point()):
            return result
        if result.isfinite().all() and not any(storage_of(each) in self._exact for each in given):
            return result
        args, kwargs = tree_map_only(torch.Tensor, self._widened, (args, kwargs))
        if kwargs.get("dtype") is torch.float16:
            kwargs["dtype"] = torch.float32
        exact = func(*args, **kwargs)
        result.copy_(exact)
        if result.dtype is torch.float16 and result.isinf().any():
            self._exact[storage_of(result)] = result, torch.empty_like(result.float()).copy_(exact)
        return result

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype is not torch.float16:
            return tensor
        if (known := self._exact.get(storage_of(tensor))) is None:
            return tensor.float()
        return known[1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
