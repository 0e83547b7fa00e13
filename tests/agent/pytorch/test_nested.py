from collections import UserDict, deque

import pytest
import torch

from finitewatch.agent.pytorch.nested import some_tensors_in, tensors_in

X = torch.ones(1)


def search(value):
    limits = []
    paths = [path for path, _ in tensors_in(value, on_limit=lambda: limits.append(1))]
    return paths, len(limits)


def nest(levels):
    return [nest(levels - 1)] if levels else X


def test_a_cycle_is_followed_once_and_is_no_limit():
    value = UserDict(a=deque([X]))
    value["a"].append(value)
    assert search(value) == (["['a'][0]"], 0)


def test_a_container_that_occurs_twice_is_searched_twice():
    assert search([[X]] * 2) == (["[0][0]", "[1][0]"], 0)


@pytest.mark.parametrize(
    "value", [nest(33), [[]] * 20_000 + [X], [0] * 1_000_000 + [X]], ids=["deep", "long", "numbers"]
)
def test_a_limit_is_reported_once(value):
    assert search([value, value]) == ([], 1)


def test_a_variable_that_holds_a_data_set_is_only_sampled():
    assert len(list(some_tensors_in([X] * 100_000, levels=1))) == 256
