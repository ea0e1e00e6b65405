from collections import Counter

import pytest

from tests.oracle import floats


@pytest.fixture
def assert_optimizes_to(check):
    """`assert_optimizes_to(function, shape, "ADD MUL")` checks the outputs against TensorFlow's, and the operators.

    An unknown dimension is tested at two lengths.
    """

    def run(function, shape, operators, **options):
        first, second = (floats(*[dim or length for dim in shape], low=-5, high=5) for length in (7, 10))
        result = check(function, first, shapes=[shape], also=[(second,)] * (None in shape), verify=False, **options)
        assert Counter(result.operators) == Counter(operators.split())

    return run
