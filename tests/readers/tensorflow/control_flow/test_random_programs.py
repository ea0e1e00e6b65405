"""`BATCHCONV_PROGRAMS=500 pytest tests/readers/tensorflow/control_flow/test_random_programs.py` runs 500 seeds."""

import os

import pytest

from tests.oracle import floats
from tests.readers.tensorflow.control_flow.programs import generate_program
from tests.readers.tensorflow.control_flow.support import I32


@pytest.mark.parametrize("seed", range(int(os.environ.get("BATCHCONV_PROGRAMS", "12"))))
def test_random_program(check, seed):
    rows, form = (None, 2)[seed // 2 % 2], ("tf1", "graphdef")[seed % 2]
    x, y = floats(2, 3), floats(3, 3)
    extra_inputs = [(I32(0), x, y), (I32(1), floats(rows or 1, 3), y), (I32(3), floats(rows or 4, 3), y)]
    check(
        generate_program(seed),
        I32(2),
        x,
        y,
        shapes=[[], [rows, 3], [3, 3]],
        form=form,
        also=extra_inputs,
        tolerance=1e-4,
    )
