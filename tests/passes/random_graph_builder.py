"""Building a random graph from a seed."""

import functools
import math
import random

import numpy as np
import tensorflow as tf

from tests.passes.graph_patterns import PATTERN_GENERATORS

_MAX_ELEMENTS = 20_000
_MAX_OUTPUTS = 4
_UNKNOWN_LENGTH = 6  # the approximate run-time length of an unknown dimension


class RandomGraphBuilder:
    """Builds its graph in TensorFlow's default graph. The same seed always gives the same graph and feeds."""

    def __init__(self, seed):
        self.seed = seed
        self._random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._weights, self._tensors, self._extra_outputs = {}, [], []
        self.steps = []
        rank = self.choose(2, 3, 3, 4, 4, 4, 4, 5)
        shape = [
            self.choose(1, 2, 3),
            *(self.choose(1, 4, 5, 6, 7) for _ in range(rank - 2)),
            self.choose(1, 3, 4, 6, 12),
        ]
        unknown = self.choose(0, 0, 0, 1, 1, min(rank - 1, 3))
        declared = [None] * unknown + shape[unknown:]
        other = [dim + self.choose(1, 2) for dim in shape[:unknown]] + shape[unknown:]
        self.feeds = [self._numbers.uniform(-4, 4, dims).astype(np.float32) for dims in (shape, other)]
        self.input = x = self.register_tensor(tf.compat.v1.placeholder(tf.float32, declared, "x"))
        for _ in range(self.choose(2, 3, 4, 6, 8)):
            x = self._apply_pattern(x)
        taps = self._extra_outputs[-_MAX_OUTPUTS:]
        self.dynamic_tensors = [y for y in self._tensors[1:] if None in y.shape[1:]]
        self.outputs = [tf.identity(y, f"y{index}") for index, y in enumerate([x, *taps])]

    def _apply_pattern(self, x):
        for _ in range(20):
            function, rank = self.choose(*PATTERN_GENERATORS)
            if rank not in (None, len(x.shape)):
                continue
            tensors, taps = len(self._tensors), len(self._extra_outputs)
            try:
                y = self.mark_output_candidate(function(self, x))
                if not all(map(self._is_usable, [y, *self._tensors[tensors:]])):
                    raise ValueError("the result is empty, too large, or of unknown rank")
            except ValueError:
                del self._tensors[tensors:], self._extra_outputs[taps:]
                continue
            self.steps.append(function.__name__)
            return y
        return x

    @staticmethod
    def _is_usable(x):
        sizes = (_UNKNOWN_LENGTH if dim is None else dim for dim in x.shape)
        return 0 < len(x.shape) <= 6 and 0 < math.prod(sizes) <= _MAX_ELEMENTS

    def choose(self, *choices):
        return self._random.choice(choices)

    def draw_bool(self, probability):
        return self._random.random() < probability

    def shuffle(self, items):
        return self._random.sample(list(items), len(items))

    def choose_axis(self, x):
        return self._random.randrange(-len(x.shape), len(x.shape))

    def register_tensor(self, x):
        """Make `x` available to later patterns."""
        if not len(x.shape):
            raise ValueError("x must have rank 1 or higher; got a scalar")
        self._tensors.append(x)
        return x

    def mark_output_candidate(self, x):
        """Register `x`, and with low probability make it an output, which no fusion may remove."""
        if self.draw_bool(0.08):
            self._extra_outputs.append(x)
        return self.register_tensor(x)

    def mutate(self, value):
        """Return `value`, or with low probability a near miss that no rule may match."""
        if not self.draw_bool(0.12):
            return value
        return (
            value * self.choose(1.05, 0.9, -1.0)
            if isinstance(value, float)
            else self.choose(tf.tanh, tf.negative)(value)
        )

    def apply_in_random_order(self, function, x, y):
        return function(*self.shuffle([x, y]))

    def multiply_factors(self, *factors):
        return functools.reduce(lambda x, y: self.apply_in_random_order(tf.multiply, x, y), self.shuffle(factors))

    def create_weights(self, *shape, fan_in=1):
        """A constant, often the same one that an earlier layer of this shape has."""
        if shape not in self._weights or self.draw_bool(0.5):
            self._weights[shape] = tf.constant(self._numbers.normal(0, fan_in**-0.5, shape).astype(np.float32))
        return self._weights[shape]

    def create_broadcastable(self, x):
        """Return an array that broadcasts against `x` along random axes, and may enlarge the result."""
        dims = [dim or 1 for dim in x.shape]
        shape = self.choose([], [], dims[-1:], dims[-1:], [self.choose(1, dim) for dim in dims], dims)
        shape = shape[self._random.randrange(len(shape) + 1) :] if self.draw_bool(0.3) else shape
        if self.draw_bool(0.1):
            shape = self.choose([1] * (len(dims) + 1), [2 if dim == 1 else 1 for dim in x.shape])
        return np.array(self._numbers.uniform(-1.5, 1.5, shape), np.float32)

    def choose_operand(self, x, same_shape=False):
        """An earlier tensor that has the shape of `x`, or broadcasts to it."""

        def is_compatible(y):
            pairs = zip(y.shape[::-1], x.shape[::-1])
            if same_shape or None in y.shape:
                return y.shape.as_list() == x.shape.as_list()
            return len(y.shape) <= len(x.shape) and all(dim in (1, other) for dim, other in pairs)

        return self.choose(x, *[y for y in self._tensors if y is not x and is_compatible(y)][-4:] * 2)
