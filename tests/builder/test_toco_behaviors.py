"""The behaviours that batchconv takes over from TOCO, under TOCO's names."""

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.graphs import constant, node, placeholder, raw_constant, write
from tests.oracle import floats, integers, run_litert


def get_applied_counts(result, name):
    return next(step for step in result.passes if step.name == name).did


@pytest.fixture
def convert(tmp_path):
    def run(*nodes, producer=1000, **options):
        return batchconv.convert(write(tmp_path / "m.pb", *nodes, producer=producer), tmp_path / "m.tflite", **options)

    return run


class TestPropagateArrayDataTypes:
    def test_types_come_from_inputs_attributes_and_comparisons(self, check):
        def model(x, n):
            return x + 1, tf.cast(x, tf.int64), tf.argmax(x, 1, tf.int32), x > 0, tf.where(x > 0, n, -n)

        outputs = check(model, floats(2, 3), integers(2, 3)).signatures["serving_default"].outputs
        assert [output.dtype for output in outputs] == ["float32", "int64", "int32", "bool", "int32"]

    def test_mixed_dtypes_are_rejected(self, convert):
        with pytest.raises(batchconv.ConversionError, match=r"AddV2 'y': .*one dtype"):
            convert(placeholder("x", 2), constant("c", [1, 2], "int32"), node("y", "AddV2", "x", "c"))


class TestResolveConstantUnaryOperator:
    FOLDS = {
        "CAST": lambda c: tf.cast(tf.cast(c * 3, tf.int32), tf.float32),
        "EXP": tf.exp,
        "LOG": tf.math.log,
        "NEG": tf.negative,
        "RSQRT": tf.math.rsqrt,
        "SQRT": tf.sqrt,
        "SQUARE": tf.square,
        "SUM": lambda c: tf.reduce_sum(c, 0),
        "REDUCE_MIN": lambda c: tf.reduce_min(c, 0),
        "REDUCE_MAX": lambda c: tf.reduce_max(c, [0, 1], keepdims=True),
        "RESHAPE": lambda c: tf.reshape(tf.transpose(tf.exp(c)), [-1, 1, 8]),
        "RELU": lambda c: tf.nn.relu(c - 4),
        "RELU6": lambda c: tf.nn.relu6(c * 2 - 4),
    }

    @pytest.mark.parametrize("rows", [2, 5000], ids=["eager", "lazy"])
    @pytest.mark.parametrize("name", FOLDS)
    def test_op_is_folded(self, check, name, rows):
        result = check(lambda x: x + self.FOLDS[name](tf.constant(floats(rows, 8, low=0.1, high=8))), floats(8))
        assert result.operators == {"ADD": 1}
        assert name in get_applied_counts(result, "ResolveConstantUnaryOperator")

    def test_a_reduction_needs_a_constant_axis(self, check):
        result = check(lambda axis: tf.reduce_sum(tf.constant(floats(3, 3)), axis), np.int32(1), also=[[np.int32(0)]])
        assert result.operators == {"SUM": 1}

    def test_large_growth_is_reported_as_missed(self, check):
        result = check(lambda x: x + tf.tile(tf.constant(floats(1, 4)), [100_000, 1]), floats(100_000, 4))
        assert result.bytes < 10_000
        assert "Tile 'Tile'" in next(step for step in result.passes if step.name == "FoldConstants").declined[0]

    def test_repeated_doubling_stops_at_a_budget(self, convert):
        doublings = [node(f"c{n + 1}", "ConcatV2", f"c{n}", f"c{n}", "axis") for n in range(30)]
        start = placeholder("x", 1), constant("c0", [1]), constant("axis", 0, "int32")
        result = convert(*start, *doublings, node("y", "Mul", "x", "c30"), verify=False)
        assert result.operators == {"CONCATENATION": 6, "MUL": 1}


class TestResolveGatherAttributes:
    def test_the_axis_becomes_an_attribute(self, check):
        result = check(lambda x, i: tf.gather(x, i, axis=-1), floats(2, 10), integers(3))
        assert get_applied_counts(result, "ResolveGatherAttributes") == {"axes resolved": 1}
        assert get_applied_counts(result, "CheckEachArray") == {"tensors checked": 3}

    def test_an_axis_with_several_values_is_an_error(self, convert):
        nodes = placeholder("x", 2, 2), constant("i", [0], "int32"), constant("axis", [0, 1], "int32")
        with pytest.raises(batchconv.ConversionError, match=r"GatherV2 'y': axis must be a single value"):
            convert(*nodes, node("y", "GatherV2", "x", "i", "axis"))


class TestCheckValidShape:
    @pytest.mark.parametrize(
        ("dims", "content", "reason"),
        [
            ([3], bytes(8), "needs 12 bytes, and its buffer holds 8"),
            ([3], bytes(16), "needs 12 bytes, and its buffer holds 16"),
            ([5000], bytes(30000), "needs 20000 bytes, and its buffer holds 30000"),
            ([-1, -3], bytes(12), "negative dimension"),
            ([2**62, 4], bytes(4), "overflows"),
            ([2**62, 2**62, 0], b"", "overflows"),
            ([2**20, 2**20], b"", "without storing it"),
            ([1] * 40, bytes(4), "40 dimensions"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_a_buffer_must_fit_its_shape(self, convert, dims, content, reason):
        with pytest.raises(batchconv.ConversionError, match=f"Const 'c': .*{reason}"):
            convert(placeholder("x", 1), raw_constant("c", dims, content), node("y", "AddV2", "x", "c"))

    def test_empty_shape_constant_denotes_a_scalar(self, convert):
        result = convert(placeholder("x", 1), raw_constant("s", [0], dtype="int32"), node("y", "Reshape", "x", "s"))
        assert run_litert(result.output, {"x": np.float32([7])})["y"].tolist() == 7

    @pytest.mark.parametrize(("listed", "values"), [([], [0, 0, 0]), ([1, 2], [1, 2, 2]), ([1, 2, 3, 4], [1, 2, 3])])
    def test_listed_values_are_padded_or_truncated(self, convert, listed, values):
        result = convert(placeholder("x", 3), raw_constant("c", [3], float_val=listed), node("y", "Sub", "c", "x"))
        assert run_litert(result.output, {"x": np.zeros(3, np.float32)})["y"].tolist() == values

    def test_operands_must_broadcast(self, convert):
        with pytest.raises(batchconv.ConversionError, match=r"Mul 'y': shapes \[2, 3\] and \[2\] do not broadcast"):
            convert(placeholder("x", 2, 3), constant("c", [1, 2]), node("y", "Mul", "x", "c"))


class TestResolveModelFlags:
    def test_input_shape_resolves_unknown_dimensions(self, convert):
        result = convert(placeholder("x", -1, -1, 3), node("y", "Abs", "x"), input_shapes={"x:0": [2, None, -1]})
        assert result.signatures["serving_default"].outputs[0].shape == [2, -1, 3]

    @pytest.mark.parametrize(
        ("dims", "reason"),
        [([2, 4], "contradicts"), ([3], "contradicts"), ([-2, 3], "not a dim"), ([1.5, 3], "must be an integer")],
    )
    def test_input_shape_is_validated(self, convert, dims, reason):
        with pytest.raises(batchconv.ConversionError, match=f"'x'.*{reason}"):
            convert(placeholder("x", -1, 3), node("y", "Abs", "x"), input_shapes={"x": dims})

    def test_a_scalar_shape_means_unknown_only_in_old_graphs(self, convert):
        nodes = placeholder("x"), node("y", "Abs", "x")
        assert convert(*nodes, producer=0, input_shapes={"x": [4]}).signatures["serving_default"].inputs[0].shape == [4]
        with pytest.raises(batchconv.ConversionError, match="contradicts"):
            convert(*nodes, input_shapes={"x": [4]})

    def test_a_shape_for_no_input_is_not_ignored(self, convert):
        with pytest.raises(batchconv.ConversionError, match=r"'Image'.*Did you mean 'image'"):
            convert(placeholder("image", 2), node("y", "Abs", "image"), input_shapes={"Image": [2]})


def test_shape_arithmetic_folds_with_a_dynamic_batch(check):
    def model(x):
        return tf.reshape(tf.exp(x), tf.stack([tf.shape(x)[0], tf.reduce_prod(tf.shape(x)[1:])]))

    result = check(model, floats(2, 3, 4), shapes=[[None, 3, 4]], also=[[floats(5, 3, 4)]])
    assert result.operators == {"EXP": 1, "RESHAPE": 1}
