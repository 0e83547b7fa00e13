import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from finitewatch import census, nan_to_num
from finitewatch.agent.census.readings import Readings
from tests.rig.tensors import (
    LAYOUTS,
    SMALL,
    WIDE,
    counts_of,
    every_pattern,
    expected_counts,
    random_bits,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's prototype features
inf, nan = math.inf, math.nan
FILLS = [(), (1.5, inf, -inf), (nan, 2.0, None), (-0.0, 1e30, 0.1)]


def as_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.view(torch.uint8).numpy().view(getattr(ml_dtypes, name, name))


def same(array, tensor):
    """The same numbers with the same signs, whatever the bits of a NaN."""
    with np.errstate(invalid="ignore"):
        ours = array.double().numpy() if torch.is_tensor(array) else array.astype(np.float64)
    return repr(ours.tolist()) == repr(tensor.double().tolist())


@pytest.mark.parametrize("dtype", SMALL, ids=str)
def test_every_small_pattern_is_counted_as_pytorch_sees_it(dtype):
    patterns = every_pattern(dtype)
    array = as_numpy(patterns)
    assert counts_of(census(patterns)) == counts_of(census(array)) == expected_counts(patterns)
    for index, value in enumerate(patterns.double().tolist()):
        abs_max = abs(value) if math.isfinite(value) else None
        expected = (math.isnan(value), value == inf, value == -inf, 1, abs_max)
        assert counts_of(census(array[index : index + 1])) == expected


@pytest.mark.parametrize("dtype", SMALL, ids=str)
@pytest.mark.parametrize("fills", FILLS, ids=str)
def test_every_small_pattern_is_replaced_as_pytorch_does(dtype, fills):
    patterns = every_pattern(dtype)
    if dtype.itemsize == 2:
        expected = torch.nan_to_num(patterns, *fills)
    else:
        given_fills, limit = (*fills, None, None, None), torch.finfo(dtype).max
        defaults = (0.0, limit, -limit)
        fills = [d if f is None else f for f, d in zip(given_fills, defaults, strict=False)]
        expected = torch.nan_to_num(patterns.double(), *fills).to(dtype)
    assert same(nan_to_num(patterns, *fills), expected)
    if not (dtype is torch.float8_e8m0fnu and fills[0] == 0):  # the libraries differ: it has no 0
        assert same(nan_to_num(as_numpy(patterns), *fills), expected)


@pytest.mark.parametrize("dtype", SMALL + WIDE, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(dtype, layout):
    tensor = LAYOUTS[layout](random_bits(dtype))
    assert counts_of(census(tensor)) == expected_counts(tensor)
    assert Readings().take(tensor).counts[:3] == expected_counts(tensor)[:3]


ARRAYS = arrays.arrays(
    st.sampled_from(["<f4", ">f4", "<f8", ">f8", "<c8", ">c16"]),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0),
).flatmap(lambda a: st.sampled_from([a, a.T, *([a[::-1], a[..., ::2]] if a.ndim else [])]))


@given(ARRAYS, st.sampled_from(FILLS), st.booleans())
def test_wider_types_agree_with_pytorch(array, fills, inplace):
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    found = census(array, first=3)
    assert counts_of(found) == counts_of(census(tensor)) == expected_counts(tensor)
    places = [tuple(place) for place in (~tensor.isfinite()).nonzero().tolist()][:3]
    assert (
        [at for at, _ in found.first] == [at for at, _ in census(tensor, first=3).first] == places
    )

    parts = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    expected = torch.nan_to_num(parts, *fills)
    expected = torch.view_as_complex(expected) if tensor.is_complex() else expected
    for given_array in (array, tensor):
        before = repr(given_array.tolist())
        result, replaced = nan_to_num(given_array, *fills, inplace=inplace, return_census=True)
        assert repr(result.tolist()) == repr(expected.tolist())
        assert (result.dtype, replaced.invalid) == (given_array.dtype, found.invalid)
        assert result is given_array if inplace else repr(given_array.tolist()) == before


@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        torch.nn.Parameter,
        lambda x: torch.complex(torch.zeros_like(x), -x).conj().imag,
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    ],
)
def test_pytorchs_other_kinds_of_tensor(make):
    found = census(make(torch.tensor([[0, -7, nan], [inf, 0, inf]])), first=2, dump=True)
    assert counts_of(found) == (1, 2, 0, 6, 7)
    assert [place for place, _ in found.first] == [(0, 2), (1, 0)]


def test_integers_lists_and_long_doubles():
    assert counts_of(census(np.array([-128, 5], np.int8))) == (0, 0, 0, 2, 128)
    assert counts_of(census(torch.tensor([True]))) == (0, 0, 0, 1, 1)
    assert counts_of(census([1.0, nan])) == counts_of(census(np.longdouble([1, nan])))
    assert nan_to_num(np.longdouble([nan, inf]), posinf=3).tolist() == [0, 3]
    assert nan_to_num(np.arange(3)).tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="array of numbers"):
        census(["text"])
    with pytest.raises(ValueError, match="writeable"):
        nan_to_num([nan], inplace=True)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::-1, 1:]])
def test_no_full_size_temporary(view):
    array = view(np.ones((2000, 4000), np.float32))
    array[::7, 5], array[-1, -1] = nan, -inf
    tracemalloc.start()
    found = census(array, first=1000)
    nan_to_num(array, inplace=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 10
    assert found.first[-1] == ((len(array) - 1, array.shape[1] - 1), -inf)
    assert (found.nan, census(array).invalid) == (len(array[::7]), 0)


def test_it_prints_well():
    array = np.array([[1, nan, -2.5], [inf, nan, -inf]], np.float32)
    assert str(census(array, first=2, dump=True)).splitlines() == [
        "float32[2, 3]: 2 NaN, 1 +Inf and 1 -Inf in 6 elements; largest finite magnitude 2.5",
        "  [0, 1] = NaN",
        "  [1, 0] = +Inf",
        "  and 2 more",
        "[[ 1.   NaN -2.5]",
        " [ Inf  NaN -Inf]]",
    ]
    assert (
        str(census(np.ones(2))) == "float64[2]: 2 elements, all finite; largest finite magnitude 1"
    )
    assert str(census(torch.ones(0, 3))) == "float32[0, 3]: empty"
