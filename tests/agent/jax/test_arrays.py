import jax
import jax.numpy as jnp
import numpy as np
import pytest

import finitewatch

VALUES = [1.0, np.nan, np.inf, -np.inf, -2.0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e5m2"])
def test_census_and_nan_to_num_take_jax_arrays(dtype):
    array, top = jnp.array(VALUES, dtype), float(jnp.finfo(dtype).max)
    replaced, found = finitewatch.nan_to_num(array, 3, neginf=-4, return_census=True)
    assert (found.nan, found.posinf, found.neginf, found.abs_max, found.dtype) == (
        1,
        1,
        1,
        2,
        dtype,
    )
    assert isinstance(replaced, jax.Array)
    assert (replaced.dtype, replaced.astype("float32").tolist()) == (dtype, [1, 3, top, -4, -2])


def test_nan_to_num_works_inside_jit_and_refuses_to_write_in_place():
    assert jax.jit(finitewatch.nan_to_num)(jnp.array(VALUES[:2])).tolist() == [1, 0]
    with pytest.raises(ValueError, match="writeable"):
        finitewatch.nan_to_num(jnp.array(VALUES), inplace=True)
