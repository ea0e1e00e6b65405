"""Operator versions that depend on more than the data dtype. Each function is a `Kernel.refine_version`."""

from collections.abc import Callable
from typing import Any

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import are_compatible, can_equal
from batchconv.ir.types import BOOL, C64, C128, F32, F64, I8, I16, I32, I64, U8, U32
from batchconv.ops.linear import is_hybrid, is_per_channel

type VersionRule = Callable[[Any, Node, int], int]

HYBRID_DENSE_PER_CHANNEL_VERSION = 12
_VARIABLE_DTYPES = frozenset({BOOL, I8, I16, I32, I64, U8, U32, F32, F64, C64, C128})


def require_version(minimum: int, condition: Callable[[Any, Node], object]) -> VersionRule:
    """Return a rule that raises the version to `minimum` where `condition(op, node)` holds."""
    return lambda op, node, version: max(version, minimum) if condition(op, node) else version


def require_version_above_4d(minimum: int) -> VersionRule:
    return require_version(minimum, lambda op, node: node.inputs[0].rank > 4)


def require_version_for_5d_broadcast(minimum: int) -> VersionRule:
    return require_version(minimum, lambda op, node: node.rank > 4 and node.inputs[0].shape != node.inputs[1].shape)


def get_atan2_version(op: Any, node: Node, version: int) -> int:
    x, y = node.inputs
    if not are_compatible(x.shape, y.shape):
        raise DiagnosticError(f"LiteRT's ATAN2 does not broadcast {x.type} and {y.type}")
    return version


def get_mul_version(op: Any, node: Node, version: int) -> int:
    x, y, result = node.inputs[0].type.quant, node.inputs[1].type.quant, node.type.quant
    return max(version, 3) if x and y and result and x.scales[0] * y.scales[0] >= result.scales[0] else version


def get_conv_version(op: Any, node: Node, version: int) -> int:
    x, weights, _ = node.inputs
    if not can_equal(x.shape[3], weights.shape[3]):  # grouped
        return 6
    return (5 if is_per_channel(weights) else 2) if is_hybrid(node) else version


def get_depthwise_version(op: Any, node: Node, version: int) -> int:
    if is_hybrid(node):
        return 6 if is_per_channel(node.inputs[1]) else 4
    return max(version, 2 if op.dilations != (1, 1) else 1)


def get_dense_version(op: Any, node: Node, version: int) -> int:
    if is_hybrid(node):
        per_tensor_version = 9 if op.asymmetric_inputs else 3
        version = HYBRID_DENSE_PER_CHANNEL_VERSION if is_per_channel(node.inputs[1]) else per_tensor_version
    return max(version, 5 if op.keep_dims else 1)


def get_transpose_version(op: Any, node: Node, version: int) -> int:
    return max(version, {5: 4, 6: 6, 7: 8, 8: 8}.get(node.rank, 1))


def get_quantize_version(op: Any, node: Node, version: int) -> int:
    return max(version, 3 if is_per_channel(node) else 2 if node.dtype == I16 else 1)


def get_fake_quant_version(op: Any, node: Node, version: int) -> int:
    if not op.is_builtin:
        raise DiagnosticError("LiteRT's FAKE_QUANT takes one full range for the whole tensor")
    return version


def get_variable_version(op: Any, node: Node, version: int) -> int:
    """Validate the dtype of a READ_VARIABLE's result or of an ASSIGN_VARIABLE's second operand."""
    value = node if op.name == "READ_VARIABLE" else node.inputs[1]
    if value.dtype not in _VARIABLE_DTYPES:
        raise DiagnosticError(f"LiteRT has no variables of {value.type}")
    return version
