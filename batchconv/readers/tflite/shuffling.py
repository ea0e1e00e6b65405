"""UndoWeightsShuffling: restores fully connected weights that TOCO stored in the layout of an ARM kernel."""

from batchconv.builder import Builder, Pass
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import U8

_ROWS, _COLUMNS = 4, 16


def undo_weights_shuffling(b: Builder, weights: Node) -> Node:
    """Return `weights`, stored as 4x16 blocks with flipped sign bits, in row-major layout."""
    shuffled = weights.value
    if shuffled is None or weights.dtype != U8 or weights.rank != 2:
        raise DiagnosticError(f"shuffled weights must be a constant uint8 matrix; got {weights.type}")
    rows, columns = shuffled.shape
    if rows % _ROWS or columns % _COLUMNS:
        raise DiagnosticError(
            f"shuffled weights must consist of complete {_ROWS}x{_COLUMNS} blocks; got {weights.type}"
        )
    blocks = shuffled.reshape(rows // _ROWS, columns // _COLUMNS, _ROWS, _COLUMNS)
    b.remarks.record_applied(Pass.UNDO_WEIGHTS_SHUFFLING, "weights restored")
    return b.const(blocks.transpose(0, 2, 1, 3).reshape(rows, columns) ^ 0x80, quant=weights.type.quant)
