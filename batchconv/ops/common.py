"""Operand checks that several families share."""

from collections.abc import Sequence

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Dim, DType, Node, SymbolicDim
from batchconv.ir.types import FLOATS, get_dtype_name
from gpu_kernels import Array, HostArray

UNKNOWN_RANK = ("the rank of an operand is unknown", "Give the input's shape with --input-shape.")


def require_same_dtype(*operands: Node) -> DType:
    dtype = operands[0].dtype
    for operand in operands:
        if operand.dtype != dtype:
            raise DiagnosticError(f"operands must have one dtype; got {get_dtype_name(dtype)} and {operand.type}")
    return dtype


def require_ranked(*operands: Node) -> None:
    if not all(operand.type.ranked for operand in operands):
        raise DiagnosticError(*UNKNOWN_RANK)


def require_rank(x: Node, rank: int, role: str) -> None:
    if len(x.shape) != rank:
        raise DiagnosticError(f"{role} must have {rank} dimensions; got {x.type}")


def require_dtype(x: Node, dtypes: Sequence[DType], role: str) -> None:
    if x.dtype not in dtypes:
        raise DiagnosticError(f"{role} must be {' or '.join(map(get_dtype_name, dtypes))}; got {x.type}")


def require_floats(x: Node) -> None:
    if x.dtype not in FLOATS:
        raise DiagnosticError(f"operand must hold floats; got {x.type}")


def as_length(element: Dim | None) -> Dim:
    """Convert an `element` of a shape operand to a dimension, which is symbolic if `element` is None."""
    if isinstance(element, int) and element < 0:
        raise DiagnosticError(f"a dimension cannot be {element}")
    return SymbolicDim.create() if element is None else element


def to_ints(array: Array) -> tuple[int, ...]:
    return tuple(array.ravel().tolist())


def check_indices(indices: Array, length: int) -> None:
    """Raise `IndexError` unless 0 <= `indices` < `length`. NumPy accepts negative indices, and CuPy accepts any."""
    if ((indices < 0) | (indices >= length)).any():
        raise IndexError(f"an index is out of range for an axis of length {length}")


def to_host(array: Array) -> HostArray:
    """Return `array` in host memory, for functions that CuPy lacks or computes nondeterministically."""
    return np.asarray(array.get() if hasattr(array, "get") else array)
