"""Helpers that parametrize tests with tables of cases. A case is a TensorFlow function and its inputs."""

import numpy as np
import pytest


def case(function, *arrays, **options):
    return function, arrays, options


def cases(**table):
    return pytest.mark.parametrize(("function", "arrays", "options"), table.values(), ids=table)


def make_dynamic_shapes(*arrays):
    """Return a `shapes` argument in which every dimension of `arrays` is dynamic."""
    return [[None] * np.ndim(array) for array in arrays]


def check_static_and_dynamic(check, function, arrays, options):
    """Run `check` with static shapes, then with fully dynamic shapes unless `options` specifies `shapes`."""
    check(function, *arrays, **options)
    if "shapes" not in options:
        check(function, *arrays, shapes=make_dynamic_shapes(*arrays), **options)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


def f32(values):
    return np.array(values, np.float32)
