import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.oracle import floats, integers
from tests.readers.tensorflow.importers.case_tables import case, cases, check_static_and_dynamic, f32, i32, i64

raw = tf.raw_ops
X, Y = floats(2, 3, 4), floats(2, 3, 4, seed=1)
EMPTY = np.zeros((0, 3), np.float32)


def make_shape_options(*shapes):
    return {"shapes": list(shapes)}


@cases(
    measures=case(
        lambda x: [
            raw.Shape(input=x),
            raw.Size(input=x, out_type=tf.int64),
            raw.Rank(input=x),
            *raw.ShapeN(input=[x, x[0]]),
        ],
        X,
    ),
    reshape=case(lambda x: [tf.reshape(x, [-1, 4]), tf.reshape(x, tf.reverse(tf.shape(x, tf.int64), [0]))], X),
    reshape_by_input=case(tf.reshape, X, i64([4, -1])),
    expand_dims=case(lambda x: [tf.expand_dims(x, axis) for axis in (0, -1, 2)], X),
    expand_dims_by_input=case(tf.expand_dims, X, i32(-2)),
    squeeze=case(lambda x: [tf.squeeze(x, [-1]), tf.squeeze(x) + 1], floats(1, 3, 1)),
    transpose=case(lambda x: [tf.transpose(x), tf.transpose(x, i64([1, 2, 0]))], X),
    transpose_by_input=case(tf.transpose, X, i32([2, 0, 1])),
    broadcast_to=case(lambda x, y: tf.broadcast_to(x, tf.shape(y)), floats(3, 1), Y),
    fill=case(lambda shape, value: tf.fill(shape, value), i64([2, 3]), f32(1.5)),
    like=case(
        lambda x: [raw.ZerosLike(x=x), raw.OnesLike(x=x), raw.Empty(shape=tf.shape(x), dtype=tf.int32, init=True)], X
    ),
    range=case(tf.range, i32(7), i32(-4), i32(-3)),
    range_of_floats=case(tf.range, f32(0.5), f32(3), f32(0.75)),
    linspace=case(
        lambda start, stop, n: raw.LinSpace(start=start, stop=stop, num=n),
        f32(1),
        f32(-2),
        i32(7),
        also=[(f32(1), f32(2), i32(1))],
    ),
    join=case(
        lambda x, y: [tf.concat([x, y], -1), tf.stack([x, y], -2), raw.Concat(concat_dim=1, values=[x, y])], X, Y
    ),
    repeat=case(
        lambda x, n: [tf.repeat(x, n, 1), tf.boolean_mask(x, n > 0, axis=1), tf.sequence_mask(n)], X, i32([2, 0, 1])
    ),
    tile=case(tf.tile, X, i64([2, 1, 3]), **make_shape_options([None] * 3, [3])),
    pad=case(lambda x: [tf.pad(x, [[0, 1], [2, 0], [1, 1]], constant_values=value) for value in (0, -2.5)], X),
    pad_by_input=case(tf.pad, X, i64([[0, 1], [2, 0], [1, 1]]), **make_shape_options([None] * 3, [3, 2])),
    mirror=case(lambda x: [tf.pad(x, [[0, 1], [2, 0], [3, 3]], mode) for mode in ("REFLECT", "SYMMETRIC")], X),
    one_hot=case(
        lambda i: [tf.one_hot(i, 4), tf.one_hot(i, 3, 5, -5, axis=1)], integers(2, 3, low=-1, high=5, dtype=np.int64)
    ),
    one_hot_of_an_index_beyond_int32=case(lambda i: tf.one_hot(i, 3), i64([2**32 + 1, 1])),
    wide_shape_arithmetic=case(
        lambda x: [tf.tile(tf.shape(x, tf.int64) * 2**33, [2]), tf.reduce_prod(tf.shape(x, tf.int64) * 2**15)], X
    ),
    broadcast_args=case(lambda x, y: raw.BroadcastArgs(s0=x, s1=y), i32([2, 1, 0]), i32([5, 1])),
    broadcast_args_of_shapes=case(lambda x, y: tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(y)), X, floats(3, 1)),
    broadcast_gradient_args=case(
        lambda x, y: list(raw.BroadcastGradientArgs(s0=x, s1=y)),
        i64([2, 1, 1, 4]),
        i64([3, 1, 4]),
        also=[(i64([1, 3]), i64([1, 3])), (i64([1, 3]), i64([3])), (i64([1]), i64([]))],
        **make_shape_options([None], [None]),
    ),
    unravel_index=case(lambda i: tf.unravel_index(i, [2, 3, 4]), i32([0, 23, 13])),
)
def test_shapes(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)


@cases(
    slice=case(lambda x: tf.slice(x, i64([1, 0, 1]), i64([-1, 2, 3])), X),
    slice_by_input=case(tf.slice, X, i32([1, 0, 1]), i32([-1, 2, 0]), **make_shape_options([None] * 3, [3], [3])),
    strided=case(
        lambda x: [x[-1], x[:, ::-1], x[..., None, 1:-1], x[None, 1, ..., ::-3], x[-9:9, 9:-9:-1], x[:, -1, -1]], X
    ),
    strided_to_empty=case(
        lambda x: [
            x[1:1],
            x[:0],
            x[:, 2:1],
            x[:, 2:-2],
            x[:, -1:-2],
            x[:, 2:0],
            x[:, 0:2:-1],
            x[:, 1:1:-1],
            x[:, -9:-8:-1],
            x[5:],
        ],
        X,
    ),
    strided_by_input=case(lambda x, i, j: [x[i], x[:, i:j], x[..., j:i:-1], x[None, :, i]], X, i32(-2), i32(3)),
    strided_by_open_int64=case(lambda x, i: [x[:, :i], x[:, -i:]], X, i64(2**40), also=[(X, i64(2))]),
    strided_scalar=case(lambda x: [x[None], x[..., None]], f32(3)),
    update=case(
        lambda x, y: raw.TensorStridedSliceUpdate(
            input=x, begin=[1, 3], end=[0, 0], strides=[1, -2], value=y, shrink_axis_mask=1, end_mask=2
        ),
        X,
        floats(4),
    ),
    split=case(lambda x: [*tf.split(x, 2, -1), *tf.split(x, [1, -1, 0], 1), *tf.unstack(x, 3, -2)], X),
    split_by_input=case(lambda x, axis: [*tf.split(x, 2, axis), *tf.split(x, [1, -1], axis)], X, i32(-1)),
    gather=case(lambda x, i: [tf.gather(x, i, axis=axis) for axis in (0, -1)], X, i64([[1, 0], [0, 0]])),
    gather_batches=case(
        lambda x, i: [tf.gather(x, i, axis=axis, batch_dims=1) for axis in (1, 2)], X, i32([[2, 0], [1, 1]])
    ),
    gather_empty=case(tf.gather, X, i32([])),
)
def test_slicing(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)


def apply_reductions(x, axis, **options):
    return [
        f(x, axis, **options) for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.reduce_max, tf.reduce_min)
    ]


@cases(
    axes=case(lambda x: [apply_reductions(x, axis) for axis in (-1, [0, 2], [], None)], X),
    keep_dims=case(lambda x: apply_reductions(x, [-2], keepdims=True), X),
    axes_by_input=case(apply_reductions, X, i64([-1, 0]), **make_shape_options([2, 3, 4], [2])),
    integer_mean=case(lambda x: apply_reductions(x, 1), i32([[-7, 2], [7, -2], [2**31 - 1, 2**31 - 5]])),
    logical=case(lambda x: [tf.reduce_any(x, 1), tf.reduce_all(x, [0, -1], keepdims=True)], X > -1),
    of_empty=case(lambda x: apply_reductions(x, 0), EMPTY, **make_shape_options([0, 3])),
    of_empty_by_input=case(lambda x: apply_reductions(x, 0)[:3], EMPTY, **make_shape_options([None, 3])),
    of_infinities=case(lambda x: [tf.reduce_max(x, 1), tf.reduce_min(x, 1)], f32([[-np.inf] * 2, [np.inf] * 2])),
    norms=case(lambda x: [tf.nn.l2_loss(x), tf.math.reduce_euclidean_norm(x, [0, -1], keepdims=True)], X),
    ties=case(
        lambda x: [tf.argmax(x, -1), tf.argmin(x, 0, tf.int32), *tf.math.top_k(x, 3)], f32([[1, 3, 3, 0], [1, 1, 1, 1]])
    ),
    top_k_by_input=case(lambda x, k: list(tf.math.top_k(x, k, index_type=tf.int64)), X, i32(2)),
    sort=case(lambda x: [tf.sort(x, 1), tf.argsort(x, direction="DESCENDING")], X),
    nth_element=case(lambda x: [raw.NthElement(input=x, n=1, reverse=flag) for flag in (False, True)], X),
    in_top_k=case(
        lambda x, t: tf.math.in_top_k(t, x, 2),
        f32([[1, 2, 2, 2], [4, 3, 2, 1], [4, 3, 2, 1], [np.inf, 1, 0, 0]]),
        i32([3, 2, 9, 0]),
    ),
    cross_entropy=case(lambda x, y: list(raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y)), X[0], Y[0]),
    sparse_cross_entropy=case(
        lambda x, y: list(raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=y)), X[0], i64([3, 0, 1])
    ),
)
def test_reductions(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)


@cases(
    elementwise=case(lambda x: [x * 1, tf.abs(x) + f32([1]), tf.atan(x), tf.zeros_like(x), tf.math.softplus(x)], X),
    measures=case(lambda x: [tf.shape(x), tf.rank(x), tf.size(x)], X),
    reshape=case(
        lambda x: [tf.reshape(x, [-1, 1]) @ f32([[1, 2]]), tf.reshape(x + 1, tf.shape(x)), tf.expand_dims(x, -1)], X
    ),
    reduce=case(lambda x: [tf.reduce_sum(x), tf.nn.l2_loss(x)], X),
    band=case(lambda x: tf.linalg.band_part(x, 0, 1), X),
)
def test_unknown_rank_is_not_treated_as_scalar(check, function, arrays, options):
    check(function, *arrays, shapes=[None], also=[(floats(5, 2),)])


@pytest.mark.parametrize("function", [lambda x: tf.gather(x, [0]), lambda x: tf.concat([x, x], 0), lambda x: x[0]])
def test_unknown_rank_diagnostic_suggests_input_shape(check, function):
    with pytest.raises(batchconv.ConversionError, match="--input-shape"):
        check(function, X, shapes=[None])


@cases(
    no_depth=case(tf.matmul, np.zeros((3, 0), np.float32), EMPTY),
    no_depth_unknown_rows=case(lambda x: x @ EMPTY, np.zeros((3, 0), np.float32), **make_shape_options([None, 0])),
    no_boxes=case(
        lambda x: [tf.unstack(x, axis=1), tf.split(x, 3, 1), tf.cumsum(x), x @ X[0]],
        EMPTY,
        **make_shape_options([None, 3]),
    ),
    no_rows=case(tf.matmul, EMPTY, floats(3, 3)),
    chain=case(lambda x: [tf.nn.softmax(x + 1), tf.pad(x, [[1, 0], [0, 0]]), tf.transpose(x)], EMPTY),
)
def test_empty_tensors(check, function, arrays, options):
    check(function, *arrays, **options)
