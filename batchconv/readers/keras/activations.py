"""Activation functions, shared by layers, their `activation` settings and operations."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

from batchconv.builder import Builder
from batchconv.decompositions import special_functions
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node, Op
from batchconv.ir.dims import normalize_axis
from batchconv.ir.types import F32, FLOATS
from batchconv.ops import elementwise as ops
from batchconv.ops.linear import LogSoftmax, Softmax
from batchconv.ops.reduce import REDUCE_MAX, SUM
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.formulas import cast_to_float
from batchconv.readers.keras.registry import EXPORT_HINT, Tensor, create_truncation_error, is_keras_module, to_list


def clip(b: Builder, x: Node, low: float, high: float) -> Node:
    return b.minimum(b.maximum(x, low), high)


def relu(b: Builder, x: Node, negative_slope: float = 0, max_value: float | None = None, threshold: float = 0) -> Node:
    if negative_slope and max_value is None and not threshold:
        return b.emit(ops.LeakyRelu(negative_slope), cast_to_float(b, x))
    if x.dtype not in FLOATS and (negative_slope or threshold % 1 or (max_value or 0) % 1):
        raise create_truncation_error(x)
    if threshold:
        y = apply_threshold(b, x, threshold, 0)
        y = y if max_value is None else clip(b, y, 0, max_value)
    elif max_value == 6:
        y = b.emit(ops.RELU6, x)
    else:
        y = b.emit(ops.RELU, x) if max_value is None else b.minimum(b.emit(ops.RELU, x), max_value)
    return b.sub(y, b.mul(b.emit(ops.RELU, b.sub(threshold, x)), negative_slope)) if negative_slope else y


def apply_threshold(b: Builder, x: Node, threshold: float, default_value: float) -> Node:
    return b.select(b.binary(ops.GREATER, x, threshold), x, default_value)


def _apply_along_axis(b: Builder, op: Op, x: Node, axis: int) -> Node:
    return b.move_axis(b.emit(op, b.move_axis(x, axis, -1)), -1, axis)


def softmax(b: Builder, x: Node, axis: int | Sequence[int] | None = -1) -> Node:
    axes = range(x.rank) if axis is None else sorted(normalize_axis(item, x.rank) for item in to_list(axis))
    if len(axes) == 1:
        return _apply_along_axis(b, Softmax(), x, axes[0])
    exponentials = b.emit(ops.EXP, b.sub(x, b.reduce(REDUCE_MAX, x, axes, keep_dims=True)))
    return b.div(exponentials, b.reduce(SUM, exponentials, axes, keep_dims=True))


def _glu(b: Builder, x: Node, axis: int = -1) -> Node:
    if not isinstance(length := x.shape[axis], int) or length % 2:
        raise DiagnosticError(f"the length of axis {axis} of {x.type} must be static and even for glu")
    return b.mul(b.narrow(x, axis, None, length // 2), b.emit(ops.LOGISTIC, b.narrow(x, axis, length // 2)))


def _squareplus(builder: Builder, x: Node, b: float = 4) -> Node:
    root = builder.emit(ops.SQRT, builder.add(builder.emit(ops.SQUARE, x), b))
    return builder.mul(builder.add(x, root), 0.5)


def _sparse_plus(b: Builder, x: Node) -> Node:
    curve = b.mul(b.emit(ops.SQUARE, b.add(clip(b, x, -1, 1), 1)), 0.25)
    return b.add(curve, b.emit(ops.RELU, b.sub(x, 1)))


def _make_unary(op: Op) -> Callable[[Builder, Node], Node]:
    return lambda b, x: b.emit(op, x)


def _wrap_with_float_cast(function: Callable[..., Node]) -> Callable[..., Node]:
    @wraps(function)
    def apply(builder: Builder, x: Node, *arguments: Any, **keywords: Any) -> Node:
        return function(builder, cast_to_float(builder, x), *arguments, **keywords)

    return apply


# The names and defaults are those of Keras 3.
_FUNCTIONS: Mapping[str, Callable[..., Node]] = {
    "linear": lambda b, x: x,
    "relu": relu,
    "relu6": _make_unary(ops.RELU6),
    "sigmoid": _make_unary(ops.LOGISTIC),
    "tanh": _make_unary(ops.TANH),
    "exponential": _make_unary(ops.EXP),
    "softmax": softmax,
    "log_softmax": lambda b, x, axis=-1: _apply_along_axis(b, LogSoftmax(), x, axis),
    "gelu": lambda b, x, approximate=False: b.emit(ops.Gelu(approximate), x),
    "leaky_relu": lambda b, x, negative_slope=0.2: b.emit(ops.LeakyRelu(negative_slope), x),
    "elu": special_functions.elu,
    "selu": special_functions.selu,
    "celu": lambda b, x, alpha=1.0: b.mul(b.emit(ops.ELU, b.div(x, alpha)), alpha),
    "softplus": special_functions.softplus,
    "softsign": special_functions.softsign,
    "silu": special_functions.swish,
    "swish": special_functions.swish,
    "mish": special_functions.mish,
    "log_sigmoid": special_functions.log_sigmoid,
    "hard_sigmoid": lambda b, x: b.mul(b.emit(ops.RELU6, b.add(x, 3)), 1 / 6),
    "hard_silu": _make_unary(ops.HARD_SWISH),
    "hard_swish": _make_unary(ops.HARD_SWISH),
    "hard_tanh": _make_unary(ops.RELU_N1_TO_1),
    "hard_shrink": lambda b, x, threshold=0.5: b.select(b.binary(ops.GREATER, b.emit(ops.ABS, x), threshold), x, 0),
    "soft_shrink": lambda b, x, threshold=0.5: b.sub(x, clip(b, x, -threshold, threshold)),
    "tanh_shrink": lambda b, x: b.sub(x, b.emit(ops.TANH, x)),
    "sparse_sigmoid": lambda b, x: clip(b, b.mul(b.add(x, 1), 0.5), 0, 1),
    "sparse_plus": _sparse_plus,
    "squareplus": _squareplus,
    "threshold": apply_threshold,
    "glu": _glu,
}
_INTEGER_PRESERVING = ("linear", "relu", "relu6", "threshold")
ACTIVATIONS = {name: f if name in _INTEGER_PRESERVING else _wrap_with_float_cast(f) for name, f in _FUNCTIONS.items()}

# The version that added each name. In an older file, the name refers to a custom function with unknown parameters.
_MIN_VERSIONS = {
    "gelu": (2, 4),
    "leaky_relu": (2, 4),
    **dict.fromkeys(("hard_swish", "hard_silu"), (3, 0)),
    **dict.fromkeys(("celu", "glu", "hard_shrink", "hard_tanh", "log_sigmoid"), (3, 7)),
    **dict.fromkeys(("soft_shrink", "squareplus", "tanh_shrink"), (3, 7)),
    **dict.fromkeys(("sparse_plus", "sparse_sigmoid", "threshold"), (3, 8)),
}
_TENSORFLOW_NAMES = {"softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}
# Modules whose defaults differ from those of Keras 3's `keras.activations`.
_APPROXIMATE_GELU_MODULES = ("keras.ops", "keras.src.ops", "keras.src.backend")
_LEGACY_HARD_SIGMOID_MODULES = ("tf_keras", "tensorflow", "keras._legacy", "keras.src.legacy")


def apply_activation(c: Call, x: Node, activation: Any) -> Node:
    """Apply a layer's `activation` setting."""
    if activation is None:
        return x
    if not isinstance(activation, dict):
        name, module = activation, ""
        is_builtin = c.version >= _MIN_VERSIONS.get(name, (2, 0))
    elif isinstance(activation["config"], dict):
        return c.apply(c.layer.get_sublayer("activation"), Tensor(x))[0].node
    else:
        name, module = activation["config"], str(activation.get("module"))
        is_builtin = is_keras_module(module)
    name = _TENSORFLOW_NAMES.get(name, name)
    if not is_builtin or name not in ACTIVATIONS:
        raise DiagnosticError(f"the activation {name!r} is a custom function or an unsupported built-in", EXPORT_HINT)
    if name == "hard_sigmoid" and (not c.keras3 or module.startswith(_LEGACY_HARD_SIGMOID_MODULES)):
        return clip(c.b, c.b.add(c.b.mul(c.b.cast(x, F32), 0.2), 0.5), 0, 1)
    if name == "gelu" and module.startswith(_APPROXIMATE_GELU_MODULES):
        return ACTIVATIONS[name](c.b, x, approximate=True)
    return ACTIVATIONS[name](c.b, x)
