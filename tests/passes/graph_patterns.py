"""Pattern generators for random graphs: each pattern that a rule matches, and its near misses.

A generator takes a `RandomGraphBuilder` and a float tensor, and returns a float tensor. It raises `ValueError` if it
does not apply.
"""

import math

import numpy as np
import tensorflow as tf

PATTERN_GENERATORS = []


def register_pattern(weight=1, rank=None):
    def register(function):
        PATTERN_GENERATORS.extend([(function, rank)] * weight)
        return function

    return register


def require_static(*dims):
    if None in dims:
        raise ValueError(f"dims must be static; got {dims}")
    return dims[0] if len(dims) == 1 else dims


def get_dims(x):
    return [tf.shape(x)[axis] if dim is None else dim for axis, dim in enumerate(x.shape)]


@register_pattern(4)
def activation(g, x):
    functions = [tf.nn.relu, tf.nn.relu, tf.nn.relu6, tf.tanh, tf.sigmoid, tf.abs, tf.negative, tf.nn.elu, tf.sin]
    return g.choose(*functions, tf.nn.leaky_relu, lambda x: x * tf.sigmoid(x))(x)


@register_pattern(2)
def clamp(g, x):
    for _ in range(g.choose(1, 2, 2, 3)):
        if g.draw_bool(0.5):
            x = g.mark_output_candidate(g.apply_in_random_order(tf.maximum, x, g.choose(0.0, 0.0, -1.0, 0.5, 1.5)))
        else:
            x = g.mark_output_candidate(g.apply_in_random_order(tf.minimum, x, g.choose(6.0, 1.0, 1.0, 0.0, -0.5)))
    return x


@register_pattern(6)
def arithmetic(g, x):
    for _ in range(g.choose(1, 1, 2, 4)):
        constant = g.create_broadcastable(x)
        if g.draw_bool(0.15):
            constant = np.full_like(constant, g.choose(0, 1, 1, -1))
        elif g.draw_bool(0.2):
            x = g.mark_output_candidate(x / (np.sign(constant) + constant))
            continue
        x = g.mark_output_candidate(g.apply_in_random_order(g.choose(tf.add, tf.subtract, tf.multiply), x, constant))
    return x


@register_pattern(4)
def merge(g, x):
    combine = g.choose(tf.add, tf.add, tf.subtract, tf.multiply, tf.maximum, lambda x, y: tf.square(x - y) / 4)
    return g.apply_in_random_order(combine, x, g.choose(tf.identity, tf.negative, tf.tanh)(g.choose_operand(x)))


@register_pattern()
def power(g, x):
    positive = tf.abs(x) + 0.5
    return g.choose(
        lambda: positive ** g.choose(2.0, 0.5, -0.5, -1.0, 1.0, 1.5), lambda: g.choose(1.0, 2.0) / tf.sqrt(positive)
    )()


@register_pattern(2)
def gelu(g, x):
    x = x * g.create_broadcastable(x) if g.draw_bool(0.3) else x
    y, cubic, root = g.mutate(x), g.mutate(0.044715), g.mutate(math.sqrt(2 / math.pi))
    gate = g.choose(
        lambda: g.mutate(1.0) + tf.math.erf(y / g.mutate(math.sqrt(2))),
        lambda: tf.math.erfc(-y * g.mutate(math.sqrt(0.5))),
        lambda: 1 + tf.tanh(root * (y + cubic * y**3)),
        lambda: 1 + tf.tanh(y * root * (1 + cubic * y * y)),
        lambda: g.mutate(1.0) + tf.tanh(root * y + root * cubic * tf.square(y) * y),
    )()
    return g.multiply_factors(
        x, g.mark_output_candidate(gate), g.mutate(0.5), *[g.choose_operand(x)] * g.draw_bool(0.2)
    )


@register_pattern(2)
def hard_swish(g, x):
    y = g.mutate(x)
    if g.draw_bool(0.4):
        return g.multiply_factors(
            x, g.mark_output_candidate(tf.clip_by_value(y / g.mutate(6.0) + g.mutate(0.5), 0.0, g.mutate(1.0)))
        )
    return g.multiply_factors(
        x, g.mark_output_candidate(g.choose(tf.nn.relu6, tf.nn.relu6, tf.nn.relu)(y + g.mutate(3.0))), g.mutate(1 / 6)
    )


@register_pattern(2)
def prelu(g, x):
    slope, y = g.create_broadcastable(x) * np.float32(g.choose(0.5, 2)), g.mutate(x)
    return g.choose(
        lambda: g.apply_in_random_order(
            g.choose(tf.add, tf.subtract), tf.nn.relu(x), slope * g.mark_output_candidate(tf.nn.relu(-y))
        ),
        lambda: tf.nn.relu(x) + slope * g.choose(tf.nn.relu, tf.nn.relu6)(y * g.mutate(-1.0)),
        lambda: tf.nn.relu(x) + slope * (y - tf.abs(x)) * 0.5,
        lambda: tf.maximum(x, 0.0) + slope * tf.minimum(y, g.choose(0.0, 0.0, 0.3)),
        lambda: g.apply_in_random_order(tf.maximum, x, y * slope),
        lambda: tf.where(g.choose(tf.greater, tf.less, tf.greater_equal)(x, 0.0), *g.shuffle([x, y * slope])),
    )()


@register_pattern(2)
def normalize(g, x):
    axis = g.choose(-1, -1, g.choose_axis(x))
    y = g.mutate(x)
    positive = tf.abs(x) + 0.1  # rounding error can dominate the direction of a vector of small norm
    other = positive if y is x else tf.tanh(positive)

    def compute_sum(z):
        return g.mark_output_candidate(tf.reduce_sum(z, axis, keepdims=not g.draw_bool(0.1)))

    def apply_softmax():
        powers = tf.exp(tf.tanh(x) - g.choose(0.0, tf.reduce_max(tf.tanh(y), g.choose(axis, 0), keepdims=True)))
        return powers / compute_sum(g.choose(powers, powers, powers + 1))

    def apply_layer_norm():
        mean, variance = tf.nn.moments(y, [axis], keepdims=True)
        gain, offset = g.create_broadcastable(x), g.create_broadcastable(x)
        return tf.nn.batch_normalization(x, g.mark_output_candidate(mean), variance, offset, gain, 0.05)

    return g.choose(
        lambda: positive * tf.math.rsqrt(tf.maximum(compute_sum(tf.square(other)), g.choose(1e-12, 1e-12, 2.0))),
        lambda: positive / tf.maximum(tf.sqrt(compute_sum(other * other)), g.choose(1e-6, 1.5)),
        lambda: tf.nn.softmax(x + g.choose(1e-9, g.create_broadcastable(x)), axis),
        lambda: tf.nn.log_softmax(x - tf.reduce_max(x, axis, keepdims=True)),
        apply_softmax,
        apply_layer_norm,
    )()


@register_pattern(3)
def reduce(g, x):
    axes = sorted({g.choose_axis(x) % len(x.shape) for _ in range(g.choose(1, 2))})
    function = g.choose(tf.reduce_mean, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_sum)
    y = g.mark_output_candidate(
        function(x, axes, keepdims=(keep_dims := g.draw_bool(0.5) or len(axes) == len(x.shape)))
    )
    if g.draw_bool(0.5):
        return y
    for axis in [] if keep_dims else axes:
        y = tf.expand_dims(y, axis)
    return g.choose(y, x * tf.sigmoid(y))


@register_pattern(4)
def dense(g, x):
    depth = require_static(x.shape[-1])
    width = -(-(1 << 14) // depth) if g.draw_bool(0.05) and depth > 8 else g.choose(1, 3, 4, depth, 24)
    weights = g.create_weights(depth, width, fan_in=depth)
    if len(x.shape) < 2 or g.draw_bool(0.3):
        y = tf.tensordot(x, weights, 1)
    elif g.draw_bool(0.2):
        y = tf.matmul(x, tf.transpose(weights)[(None,) * g.choose(0, 1, 3)], transpose_b=True)
    else:
        y = tf.matmul(x, weights)
    y = g.mark_output_candidate(y) + g.create_weights(width) if g.draw_bool(0.6) else y
    return (
        y
        if width < 100
        else tf.matmul(
            g.mark_output_candidate(y * g.create_weights(width))[..., None, :], g.create_weights(width, 2, fan_in=width)
        )
    )


@register_pattern(2)
def attention(g, x):
    depth = require_static(x.shape[-1])
    queries, keys = (
        g.mark_output_candidate(tf.matmul(x, g.create_weights(depth, 4, fan_in=depth)) + g.create_weights(4))
        for _ in range(2)
    )
    if g.draw_bool(0.5):
        queries, keys = (tf.reshape(y, [*get_dims(y)[:-1], 2, 2]) for y in (queries, keys))
    transpose_matrix = tf.linalg.matrix_transpose
    scores = g.choose(
        lambda: tf.matmul(queries, keys, transpose_b=True),
        lambda: tf.matmul(queries, transpose_matrix(keys)),
        lambda: tf.matmul(transpose_matrix(queries), keys),
        lambda: tf.matmul(transpose_matrix(queries), transpose_matrix(keys), transpose_a=True),
    )()
    return g.choose(tf.divide, tf.multiply)(g.mark_output_candidate(scores), g.choose(2.0, -0.5))


def apply_convolution(g, x, stride=1, padding="SAME", dilation=1):
    channels, size = require_static(x.shape[3]), (g.choose(1, 2, 3), g.choose(1, 3, 3))
    strides, dilations = [1, stride, stride, 1], [dilation] * 2
    if g.draw_bool(0.3):
        filters = g.create_weights(*size, channels, g.choose(1, 2), fan_in=math.prod(size))
        return tf.nn.depthwise_conv2d(x, filters, strides, padding, dilations=dilations)
    group_channels = 1 if dilation == 1 and g.draw_bool(0.1) else channels
    count = g.choose(1, 3, channels, 4) if group_channels == channels else 2 * channels
    filters = g.create_weights(*size, group_channels, count, fan_in=math.prod(size) * group_channels)
    return tf.nn.conv2d(x, filters, strides, padding, dilations=dilations)


def apply_batch_norm(g, x):
    gain, offset, mean, variance = (g.create_weights(require_static(x.shape[3])) for _ in range(4))
    return tf.compat.v1.nn.fused_batch_norm(x, gain, offset, mean, tf.abs(variance) + 0.5, is_training=False)[0]


@register_pattern(8, rank=4)
def convolution(g, x):
    padding, stride = g.choose("SAME", "VALID"), g.choose(1, 1, 2)
    if g.draw_bool(0.3):
        x = g.mark_output_candidate(
            tf.pad(
                x, [(0, 0), *[g.choose((1, 1), (1, 1), (0, 1), (1, 0))] * 2, (0, 0)], constant_values=g.choose(0, 0, 1)
            )
        )
    y = g.mark_output_candidate(apply_convolution(g, x, stride, padding, g.choose(1, 1, 2) if stride == 1 else 1))
    return apply_batch_norm(g, y) if g.draw_bool(0.4) else y


@register_pattern(2, rank=4)
def transposed_convolution(g, x):
    batch, height, width, channels = get_dims(x)
    filters = g.create_weights(g.choose(2, 3), 2, 3, require_static(x.shape[3]), fan_in=3 * channels)
    return apply_batch_norm(
        g, g.mark_output_candidate(tf.nn.conv2d_transpose(x, filters, [batch, 2 * height, 2 * width, 3], 2))
    )


@register_pattern(3, rank=4)
def dilated(g, x):
    block, base = g.choose([2, 2], [3, 2], [1, 2]), [g.choose((0, 0), (2, 2), (3, 3), (1, 2)) for _ in range(2)]
    paddings, crops = tf.required_space_to_batch_paddings(tf.stack(get_dims(x)[1:3]), block, base)
    y = g.mark_output_candidate(
        apply_convolution(
            g,
            g.mark_output_candidate(tf.space_to_batch(x, block, paddings)),
            padding=g.choose("VALID", "VALID", "SAME"),
        )
    )
    y = g.choose(tf.identity, tf.nn.relu, tf.tanh, lambda y: apply_batch_norm(g, y))(y)
    return tf.batch_to_space(y, g.choose(block, block, block[::-1]), crops + g.choose(0, 0, [[1, 0], [0, 1]]))


@register_pattern(3, rank=3)
def convolution_1d(g, x):
    filters = g.create_weights(size := g.choose(1, 2, 3), depth := require_static(x.shape[2]), 3, fan_in=size * depth)
    padding, rate = g.choose("SAME", "VALID"), g.choose(1, 2, 3)

    def apply_layer(y, _, padding):
        return g.mark_output_candidate(tf.nn.conv1d(y, filters, 1, padding)) + g.create_weights(3)

    return tf.nn.with_space_to_batch(x, [rate], padding, apply_layer, filter_shape=tf.shape(filters))


@register_pattern(2, rank=4)
def pool(g, x):
    geometry = g.choose(1, 2, 3), g.choose(1, 2), g.choose("SAME", "VALID")
    if g.draw_bool(0.4):
        return tf.sqrt(g.mark_output_candidate(tf.nn.avg_pool2d(g.choose(tf.square(x), tf.abs(x)), *geometry)))
    return g.choose(tf.nn.max_pool2d, tf.nn.avg_pool2d)(x, *geometry)


@register_pattern(5, rank=4)
def channels_first(g, x):
    """Apply random patterns between the transposes of a channels-first layer."""
    y = g.register_tensor(tf.transpose(apply_convolution(g, x), (0, 3, 1, 2)))
    for _ in range(g.choose(1, 2, 3)):
        y = g.register_tensor(
            g.choose(activation, arithmetic, merge, pad, join, slice_or_split, reduce, prelu, hard_swish, gelu)(g, y)
        )
    return tf.transpose(y, (0, 2, 3, 1)) if len(y.shape) == 4 else y


@register_pattern(2, rank=4)
def upsample(g, x):
    height, width, channels = require_static(*x.shape[1:])
    rows, columns = g.choose(1, 2, 3), g.choose(2, 3)
    if g.draw_bool(0.3):
        return tf.repeat(tf.repeat(x, rows, 1), columns, 2)
    expanded_shape, counts = [-1, height, 1, width, 1, channels], [1, 1, rows, 1, columns, 1]
    if g.draw_bool(0.3):
        expanded_shape, counts = [-1, 1, height, 1, width, channels], [1, rows, 1, columns, 1, 1]
    y = tf.reshape(x, expanded_shape)
    y = g.choose(tf.tile(y, counts), y * np.full(counts, g.mutate(1.0), np.float32))
    return tf.reshape(y, [-1, *g.choose(list, list, g.shuffle)([height * rows, width * columns]), channels])


@register_pattern(4)
def transpose(g, x):
    return tf.transpose(x, g.shuffle(range(len(x.shape))))


@register_pattern(5)
def reshape(g, x):
    dims, axis = get_dims(x), g.choose_axis(x) % len(x.shape)
    non_unit_dims = [dim for dim, static in zip(dims, x.shape) if static != 1] or [1]
    non_unit_dims.insert(g.choose(*range(len(non_unit_dims) + 1)), 1)
    return g.choose(
        lambda: tf.expand_dims(x, g.choose(axis, -1)),
        lambda: tf.squeeze(x, [x.shape.as_list().index(1)]),
        lambda: tf.reshape(x, non_unit_dims),
        lambda: tf.reshape(x, g.shuffle(dims)),
        lambda: tf.reshape(x, [*dims[:axis], math.prod(dims[axis : axis + 2]), *dims[axis + 2 :]]),
        lambda: tf.reshape(x, [-1, *dims[axis:]]),
        lambda: tf.reshape(x, [*dims[:-1], 2, require_static(x.shape[-1]) // 2 or 1]),
    )()


@register_pattern(2)
def pad(g, x):
    for _ in range(g.choose(1, 2)):
        amounts = [g.choose((0, 0), (0, 0), (1, 0), (1, 1)) for _ in x.shape]
        x = tf.pad(x, amounts, g.choose("CONSTANT", "CONSTANT", "SYMMETRIC"), g.choose(0.0, 0.0, 0.5))
    return x


@register_pattern(3)
def join(g, x):
    axis, other = g.choose_axis(x), g.choose_operand(x, same_shape=True)
    parts = g.shuffle([x, other, tf.tanh(x)])[: g.choose(2, 3)]
    joined = g.mark_output_candidate(g.choose(tf.concat, tf.stack)(parts, axis))
    index = g.choose(*range(len(parts)))
    return g.choose(
        lambda: joined,
        lambda: tf.concat([joined, tf.sin(joined)], g.choose(axis, 0)),
        lambda: tf.split(joined, len(parts), g.choose(axis, axis, 0))[index],
        lambda: tf.unstack(joined, axis=g.choose(axis, axis, 0))[g.choose(0, -1)],
        lambda: tf.gather(joined, g.choose(index, [index], [[index]]), axis=axis),
        lambda: slice_or_split(g, joined, axis),
    )()


@register_pattern(3)
def slice_or_split(g, x, axis=None):
    axis = (g.choose_axis(x) if axis is None else axis) % len(x.shape)
    length = require_static(x.shape[axis])
    half, before = length // 2, (slice(None),) * axis
    part = g.choose(slice(half, None), slice(None, length - half), slice(-1, None), slice(None, None, -1), half, -1)
    return g.choose(
        lambda: x[(*before, part)],
        lambda: x[(*before, part, ...)][g.choose(..., slice(0, 1), None)],
        lambda: tf.slice(x, [half * (a == axis) for a in range(len(x.shape))], [-1] * len(x.shape)),
        lambda: tf.concat(g.choose(list, g.shuffle)(tf.split(x, [half, length - half], axis)), g.choose(axis, axis, 0)),
        lambda: tf.stack(g.choose(list, g.shuffle)(tf.unstack(x, axis=axis)), g.choose(axis, 0)),
        lambda: tf.multiply(*tf.split(x, 2, axis)),
    )()


@register_pattern(2)
def fill(g, x):
    shape = tf.shape(g.choose_operand(x, same_shape=True))
    small = tf.reduce_mean(x, axis := g.choose_axis(x), keepdims=True)
    full = g.choose(
        lambda: (1 - tf.cast(tf.fill(shape, g.choose(0, 1, 2)), tf.float32)) * 0.5,
        lambda: tf.gather(g.create_weights(3), tf.fill(shape, g.choose(0, 2))),
        lambda: tf.broadcast_to(small, shape),
        lambda: tf.tile(small, [dim if a == axis % len(x.shape) else 1 for a, dim in enumerate(get_dims(x))]),
    )()
    return g.apply_in_random_order(g.choose(tf.add, tf.multiply, tf.subtract), g.choose(x, x, small), full)


@register_pattern()
def casts(g, x):
    """Cast the graph input, since rounding would amplify any error in a computed value."""
    y = g.input * 4
    for dtype in [g.choose(tf.int32, tf.int64, tf.bool, tf.int16, tf.float32, tf.float16) for _ in range(3)]:
        y = tf.cast(y, dtype)
        y = (y + 2) * 3 * -1 - 1 if dtype == tf.int32 and g.draw_bool(0.5) else y
    return x + tf.reduce_mean(g.mark_output_candidate(tf.cast(y, tf.float32) / 16))


@register_pattern()
def select(g, x):
    mask = g.choose(np.array(True), g.create_broadcastable(x) > 0, tf.logical_not(tf.reduce_max(g.input) > 1.9))
    return tf.where(mask, x, g.choose(g.choose_operand(x), 0.5))
