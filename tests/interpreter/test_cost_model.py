"""Each op states its cost, and a graph's estimate is derived from those."""

import numpy as np
import pytest

from batchconv.builder import Builder
from batchconv.interpreter.cost_model import estimate_evaluation_cost
from batchconv.ir import Graph, SymbolicDim, TensorType
from batchconv.ir.types import F32
from batchconv.ops.convolution import Conv2D, DepthwiseConv2D
from batchconv.ops.elementwise import ADD
from batchconv.ops.linear import BatchMatMul, FullyConnected
from batchconv.ops.transposed import TransposeConv


@pytest.mark.parametrize(
    ("op", "shapes", "element_count", "expected"),
    [
        (ADD, [(4, 5), (5,)], 20, 0),
        (FullyConnected(), [(2, 8), (3, 8), (3,)], 6, 6 * 8),
        (BatchMatMul(transpose_x=True), [(7, 2), (7, 3)], 6, 6 * 7),
        (Conv2D(), [(1, 6, 6, 2), (5, 3, 3, 2), (5,)], 80, 80 * 18),
        (DepthwiseConv2D(), [(1, 6, 6, 2), (1, 3, 3, 2), (2,)], 32, 32 * 9),
        (TransposeConv(strides=(2, 2)), [(4,), (5, 2, 2, 3), (1, 4, 4, 3), (5,)], 320, 16 * 60),
    ],
)
def test_product_count(op, shapes, element_count, expected):
    assert op.estimate_cost(shapes, element_count).product_count == expected


def test_an_unknown_batch_size_is_taken_from_the_inputs():
    def estimate_cost(batch_size):
        builder = Builder()
        x = builder.input(TensorType(F32, (batch_size, 64)))
        y = builder.emit(FullyConnected(), x, builder.const(np.ones((32, 64), F32)), builder.const(np.ones(32, F32)))
        return estimate_evaluation_cost(Graph({"x": x}, {"y": y}), [np.zeros((100, 64), F32)])

    assert estimate_cost(SymbolicDim.create()) == pytest.approx(estimate_cost(100))
