import pytest


def thorough(*values):
    """A test's parameters that run only under `--thorough`."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def thorough_if_named(values, *names):
    return [thorough(each) if str(each) in names else each for each in values]


def sampled(values, step):
    """All but every `step`-th of the values run only under `--thorough`."""
    return [each if index % step == 0 else thorough(each) for index, each in enumerate(values)]
