"""Slices with seeded random indices, since XNNPACK and the built-in kernels have different edge cases."""

import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats

SHAPE = (3, 1, 4)


def generate_index(random):
    def generate_bound():
        return None if random.random() < 0.3 else int(random.integers(-6, 7))

    return tuple(
        int(random.integers(-length, length))
        if random.random() < 0.1
        else slice(generate_bound(), generate_bound(), int(random.choice([1, 1, 1, 1, 1, 1, 2, -1, -3])))
        for length in SHAPE[: random.integers(1, 4)]
    )


@pytest.mark.parametrize("declared", [SHAPE, (None, 1, 4), (None, None, None)])
def test_strided_slices(check, declared):
    random = np.random.default_rng(0)
    indices = [generate_index(random) for _ in range(150)]
    # The sums detect a wrong length even where the result should be empty.
    check(lambda x: [tf.reduce_sum(x[index] + 3) for index in indices], floats(*SHAPE), shapes=[declared])


@pytest.mark.parametrize("declared", [SHAPE, (None, None, None)])
def test_slices(check, declared):
    random = np.random.default_rng(0)
    begins = [[int(random.integers(length + 1)) for length in SHAPE] for _ in range(60)]
    sizes = [[int(random.integers(-1, length - start + 1)) for length, start in zip(SHAPE, begin)] for begin in begins]
    check(lambda x: [tf.slice(x, *pair) for pair in zip(begins, sizes)], floats(*SHAPE), shapes=[declared])
