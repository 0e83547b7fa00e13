"""Names the rows of a batch for which a model returned NaN or +Inf."""

from collections.abc import Sequence

import torch

_NAMED = 16


def bad_rows(outputs: Sequence[torch.Tensor]) -> str | None:
    """The batch is taken to be the first dimension of the first bad output that has several."""
    for output in outputs:
        is_plain = output.layout is torch.strided and not output.is_nested
        if is_plain and output.dim() > 1 and output.is_floating_point():
            highest = output.detach().flatten(1).float().amax(dim=1)
            rows = (highest.isnan() | highest.isposinf()).nonzero().flatten().tolist()
            if rows:
                more = f" and {len(rows) - _NAMED} more" if len(rows) > _NAMED else ""
                named = ", ".join(map(str, rows[:_NAMED]))
                return f"row{'s' * (len(rows) > 1)} {named}{more} (of {len(output)})"
    return None
