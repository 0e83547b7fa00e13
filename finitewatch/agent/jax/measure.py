"""Counts the invalid values of many arrays on their device, in one launch that nobody waits for."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.api import jit

from finitewatch.agent.census.counts import Counts


class Measurement:
    def __init__(self, arrays: Sequence[Any]) -> None:
        self.dtypes = [each.dtype.name for each in arrays]
        self.sizes = [each.size for each in arrays]
        self._table = _jitted_table(list(arrays))

    @property
    def is_ready(self) -> bool:
        return bool(self._table.is_ready())

    def counts(self) -> list[tuple[Counts, bool]]:
        """Waits for the device. The flag says whether the array's first element is negative."""
        rows = np.asarray(self._table).tolist()
        return [(Counts(int(a), int(b), int(c), top), first < 0) for a, b, c, top, first in rows]


def _table(arrays: list[Any]) -> Any:
    """A maximum is NaN if any element is, so one read shows whether counting is needed."""
    wide = jnp.result_type(float)
    tops = jnp.stack([jnp.abs(each).max().astype(wide) for each in arrays])
    firsts = jnp.stack([each[(0,) * each.ndim].astype(wide) for each in arrays])

    def count() -> Any:
        return jnp.stack([_counts(each.astype(wide)) for each in arrays])

    def finite() -> Any:
        return jnp.zeros((len(arrays), 4), wide).at[:, 3].set(tops)

    return jnp.column_stack([lax.cond(jnp.isfinite(tops).all(), finite, count), firsts])


def _counts(array: Any) -> Any:
    kinds = (jnp.isnan(array), array == jnp.inf, array == -jnp.inf)
    top = jnp.where(jnp.isfinite(array), jnp.abs(array), 0).max()
    return jnp.stack([*(each.sum(dtype=array.dtype) for each in kinds), top])


def _copies(arrays: list[Any]) -> list[Any]:
    return [jnp.copy(each) for each in arrays]


_jitted_table, copies_of = jit(_table), jit(_copies)
