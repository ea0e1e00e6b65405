import pytest

import batchconv
from tests.oracle import RESOLVERS, assert_matches, run_litert


@pytest.fixture
def check_against(check):
    """Like `check`, for a model that TensorFlow cannot run on a CPU. `reference` is an equivalent model that it can."""

    def compare(model, reference, *arrays):
        source, names, _ = check.export(model, arrays)
        batchconv.convert(source, output := source.with_suffix(".tflite"), **names)
        for resolver in RESOLVERS:
            actual = run_litert(output, {f"x{i}": x for i, x in enumerate(arrays)}, resolver=resolver)
            for index, expected in enumerate(check.export(reference, arrays)[2](*arrays)):
                assert_matches(actual[f"y{index}"], expected)

    return compare
