import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_library, op_def_registry

from tests.oracle import floats

raw = tf.raw_ops
FILTER, BIAS = floats(3, 3, 3, 4), floats(4)
NORM = [floats(4, seed=1), BIAS, floats(4, seed=2), floats(4, low=0.1)]


def apply_internal_op(op, **arguments):
    """Apply an op that has no Python wrapper, and supply the attribute defaults that a wrapper would."""
    unset = {attribute.name: None for attribute in op_def_registry.get(op).attr if attribute.HasField("default_value")}
    unset.pop("num_host_args", None)  # inferred
    return op_def_library.apply_op(op, name="fused", **unset | arguments)


@pytest.mark.parametrize("mode", ["REFLECT", "SYMMETRIC"])
def test_from_optimize_for_inference(check_against, mode):
    def run_model(x):
        common = {"input": x, "paddings": [[0, 0], [1, 2], [2, 1], [0, 0]], "filter": FILTER, "mode": mode}
        common |= {"strides": [1, 2, 1, 1], "padding": "VALID"}
        resized = [raw.FusedResizeAndPadConv2D(size=[8, 9], resize_align_corners=c, **common) for c in (False, True)]
        return [raw.FusedPadConv2D(**common), *resized]

    def run_per_image(x):
        """TensorFlow's kernel computes different results for the second image of a batch than for that image alone."""
        return [tf.concat(results, 0) for results in zip(run_model(x[:1]), run_model(x[1:]))]

    check_against(run_model, run_per_image, floats(2, 5, 6, 3))


@pytest.mark.parametrize(
    ("steps", "arguments"),
    [(["BiasAdd"], [BIAS]), (["BiasAdd", "LeakyRelu"], [BIAS]), (["FusedBatchNorm", "Relu6"], NORM)],
)
def test_convolutions_from_grappler(check, steps, arguments):
    def run_model(x):
        operands = {"input": x, "filter": FILTER, "args": list(map(tf.constant, arguments)), "host_args": []}
        options = {"strides": [1, 2, 2, 1], "padding": "SAME", "epsilon": 0.01, "leakyrelu_alpha": 0.3}
        return apply_internal_op("_FusedConv2D", **operands, **options, num_args=len(arguments), fused_ops=steps)

    check(run_model, floats(2, 5, 6, 3))


def test_matmul_from_grappler(check):
    def run_model(x):
        return apply_internal_op(
            "_FusedMatMul", a=x, b=floats(4, 3), args=[BIAS], transpose_b=True, fused_ops=["BiasAdd", "Elu"]
        )

    check(run_model, floats(2, 3))
