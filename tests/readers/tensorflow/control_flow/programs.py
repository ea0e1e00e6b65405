"""Seeded random programs of nested loops, branches and lists over matrices of three columns."""

import random

import tensorflow as tf

from tests.oracle import floats

_DYNAMIC_ROWS = tf.TensorShape([None, 3])


def generate_program(seed):
    """Return a random function of a count and two matrices, determined by `seed`."""
    return lambda n, x, y: _generate_block(seed, [n], [x, y, x[:1]], 2, 3)


def _generate_block(seed, counts, values, results, depth):
    """TensorFlow may trace a body again, so each gets its own seed rather than a shared generator."""
    rng, values = random.Random(seed), list(values)
    for _ in range(rng.randint(0 if depth < 3 else 2, 3)):
        step = rng.choice(
            [
                _generate_arithmetic,
                _generate_arithmetic,
                _generate_branch,
                _generate_loop,
                _generate_map,
                _generate_tensor_array,
            ]
            if depth
            else [_generate_arithmetic]
        )
        values += step(rng, counts, values, depth - 1)
    return [rng.choice(values[-4:]) for _ in range(results)]


def _generate_arithmetic(rng, counts, values, depth):
    x, y = rng.choice(values), rng.choice(values)
    options = [
        lambda: tf.tanh(x @ floats(3, 3, seed=rng.randrange(9))),
        lambda: x * 0.5 + y[-1],
        lambda: tf.concat([x, y], 0)[:5],
        lambda: tf.concat([x[1:], y[:1]], 0),
        lambda: tf.reduce_mean(x, 0, keepdims=True),
        lambda: x - tf.cast(rng.choice(counts), tf.float32),
        lambda: tf.constant(floats(rng.randint(1, 2), 3)),
        lambda: tf.ones_like(x) * tf.cast(tf.shape(y)[0], tf.float32),
    ]
    return [rng.choice(options)()]


def _generate_branch(rng, counts, values, depth):
    count, seeds = rng.randint(1, 3), (rng.random(), rng.random())
    predicate = rng.choice(
        [lambda: rng.choice(counts) % 2 > 0, lambda: tf.shape(rng.choice(values))[0] > 1, lambda: tf.constant(True)]
    )()
    then, otherwise = (lambda seed=seed: _generate_block(seed, counts, values, count, depth) for seed in seeds)
    return tf.nest.flatten(tf.cond(predicate, then, otherwise))


def _generate_loop(rng, counts, values, depth):
    initial, limit, seed = rng.choices(values, k=rng.randint(1, 3)), rng.choice(counts), rng.random()

    def body(i, *carried):
        return [i + 1, *_generate_block(seed, [*counts, i], [*values, *carried], len(carried), depth)]

    shapes = [tf.TensorShape([]), *[_DYNAMIC_ROWS] * len(initial)]
    return tf.while_loop(lambda i, *_: i < limit, body, [0, *initial], shapes)[1:]


def _generate_map(rng, counts, values, depth):
    seed = rng.random()
    return [
        tf.map_fn(
            lambda row: _generate_block(seed, counts, [*values, row[None]], 1, depth)[0][0] + row, rng.choice(values)
        )
    ]


def _generate_tensor_array(rng, counts, values, depth):
    limit, seed, grows = rng.choice(counts) + 1, rng.random(), rng.random() < 0.5
    empty = tf.TensorArray(tf.float32, 0 if grows else limit, dynamic_size=grows, infer_shape=False)

    def body(i, array):
        return [i + 1, array.write(i, _generate_block(seed, [*counts, i], values, 1, depth)[0])]

    joined = tf.while_loop(lambda i, _: i < limit, body, [0, empty])[1].concat()
    return [tf.reshape(joined, [-1, 3])[-4:]]
