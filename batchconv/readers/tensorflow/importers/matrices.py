"""Products and diagonals of matrices."""

from typing import NamedTuple

from batchconv.builder import Builder
from batchconv.decompositions.einsum import einsum
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.dims import can_equal
from batchconv.ops.elementwise import EQUAL, LESS, LESS_EQUAL, LOGICAL_AND, LOGICAL_OR, NEG
from batchconv.readers.tensorflow.importers.layers import batch_matmul
from batchconv.readers.tensorflow.registry import importer


@importer("Einsum", "XlaEinsum")
def einstein_sum(b: Builder, first: Node, *rest: Node, equation: str) -> Node:
    return einsum(b, equation, first, *rest)


@importer("BatchMatMulV3")
def batch_matmul_v3(b: Builder, x: Node, y: Node, *, Tout: DType, adj_x: bool = False, adj_y: bool = False) -> Node:
    return batch_matmul(b, b.cast(x, Tout), b.cast(y, Tout), adj_x=adj_x, adj_y=adj_y)


@importer("Cross")
def cross(b: Builder, x: Node, y: Node) -> Node:
    if not all(operand.rank and can_equal(operand.shape[-1], 3) for operand in (x, y)):
        raise DiagnosticError(f"the last axes of {x.type} and {y.type} must have 3 elements")
    rotation = (1, 2, 0)
    return b.gather(b.sub(b.mul(x, b.gather(y, rotation, -1)), b.mul(b.gather(x, rotation, -1), y)), rotation, -1)


def _get_matrix_dims(b: Builder, x: Node) -> tuple[Node, Node]:
    if x.type.ranked and x.rank < 2:
        raise DiagnosticError(f"the input must have rank 2 or more; got {x.type}")
    return b.to_scalar(b.get_dim(x, -2)), b.to_scalar(b.get_dim(x, -1))


def _create_index_grid(b: Builder, rows: Node, columns: Node) -> tuple[Node, Node]:
    return b.expand_dims(b.arange(rows), 1), b.arange(columns)


def _gather_masked(b: Builder, x: Node, axis_count: int, valid: Node, positions: Node, default: Node) -> Node:
    """Gather `positions` from the flattened last `axis_count` axes of `x` where `valid`; elsewhere return `default`."""
    sizes = b.get_dims(x)
    flat = b.reshape(x, [*sizes[:-axis_count], b.multiply_sizes(sizes[-axis_count:])])
    return b.select(valid, b.gather(flat, b.select(valid, positions, 0), -1), default)


class _Band(NamedTuple):
    """Diagonals `low` to `high`.

    The packed form has one row per diagonal, `high` first, padded to the maximum length.
    """

    low: int
    high: int
    align: str  # alignment of the superdiagonals and of the subdiagonals within their rows

    @staticmethod
    def from_operand(k: Node | None, align: str) -> "_Band":
        ends = (0,) if k is None else k.require_ints("diagonal index")
        if len(ends) not in (1, 2) or ends[0] > ends[-1]:
            raise DiagnosticError(
                f"the diagonal index k must be one integer or two in ascending order; got {list(ends)}"
            )
        if align not in ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"):
            raise DiagnosticError(f"the alignment {align!r} is unknown")
        return _Band(ends[0], ends[-1], align)

    @property
    def packed_axes(self) -> int:
        return 1 if self.low == self.high else 2

    def compute_max_length(self, b: Builder, rows: Node, columns: Node) -> Node:
        return self.compute_length(b, b.ints(min(max(self.low, 0), self.high)), rows, columns)

    @staticmethod
    def compute_length(b: Builder, diagonal: Node, rows: Node, columns: Node) -> Node:
        return b.minimum(b.add(rows, b.minimum(diagonal, 0)), b.sub(columns, b.maximum(diagonal, 0)))

    def compute_offset(self, b: Builder, diagonal: Node, rows: Node, columns: Node) -> Node:
        slack = b.sub(self.compute_max_length(b, rows, columns), self.compute_length(b, diagonal, rows, columns))
        above, below = (slack if side == "RIGHT" else b.ints(0) for side in self.align.split("_"))
        return b.select(b.binary(LESS, diagonal, 0), below, above)

    def unpack(self, b: Builder, packed: Node, rows: Node, columns: Node, background: Node) -> Node:
        if packed.rank < self.packed_axes:
            raise DiagnosticError(f"{packed.type} does not hold diagonals {self.low} to {self.high}")
        row, column = _create_index_grid(b, rows, columns)
        if self.low == self.high:
            on_diagonal = b.emit(EQUAL, b.add(row, self.low), column)
            if rows is columns and self.low == 0:
                return b.select(on_diagonal, b.expand_dims(packed, -1), background)
            return _gather_masked(b, packed, 1, on_diagonal, b.minimum(row, column), background)
        diagonal = b.sub(column, row)
        start = b.mul(b.sub(self.high, diagonal), self.compute_max_length(b, rows, columns))
        diagonal_index = b.add(b.minimum(row, column), self.compute_offset(b, diagonal, rows, columns))
        return _gather_masked(
            b, packed, 2, b.is_in_range(diagonal, self.low, self.high), b.add(start, diagonal_index), background
        )

    def pack(self, b: Builder, x: Node, padding: Node) -> Node:
        rows, columns = _get_matrix_dims(b, x)
        diagonal = b.ints(self.high)
        if self.low != self.high:
            diagonal = b.expand_dims(b.sub(diagonal, b.arange(self.high - self.low + 1)), 1)
        diagonal_index = b.sub(
            b.arange(self.compute_max_length(b, rows, columns)), self.compute_offset(b, diagonal, rows, columns)
        )
        positions = b.add(
            b.mul(b.sub(diagonal_index, b.minimum(diagonal, 0)), columns), b.add(diagonal_index, b.maximum(diagonal, 0))
        )
        valid = b.is_in_range(diagonal_index, 0, b.sub(self.compute_length(b, diagonal, rows, columns), 1))
        return _gather_masked(b, x, 2, valid, positions, padding)


@importer("MatrixDiagV3")
def matrix_diag(
    b: Builder, packed: Node, k: Node, rows: Node, columns: Node, padding: Node, *, align: str = "RIGHT_LEFT"
) -> Node:
    """Infer `rows` or `columns` of -1 as the minimum that holds the diagonals. If both are -1, the result is square."""
    band, max_length = _Band.from_operand(k, align), b.to_scalar(b.get_dim(packed, -1))
    extra = -min(band.high, 0), max(band.low, 0)
    if rows.ints == columns.ints == (-1,):
        rows = columns = b.add(max_length, max(extra)) if max(extra) else max_length
    else:
        square = b.binary(EQUAL, b.maximum(rows, columns), -1)
        min_dims = [b.add(max_length, b.select(square, b.ints(max(extra)), amount)) for amount in extra]
        rows, columns = (b.maximum(dim, length) for dim, length in zip((rows, columns), min_dims))
    return band.unpack(b, packed, rows, columns, padding)


@importer("MatrixDiagV2")
def matrix_diag_v2(b: Builder, packed: Node, k: Node, rows: Node, columns: Node, padding: Node) -> Node:
    return matrix_diag(b, packed, k, rows, columns, padding, align="LEFT_LEFT")


@importer("MatrixDiag", "BatchMatrixDiag")
def matrix_diag_v1(b: Builder, packed: Node) -> Node:
    return matrix_diag(b, packed, b.ints(0), b.ints(-1), b.ints(-1), b.const(0, packed.dtype))


@importer("MatrixSetDiagV3")
def matrix_set_diag(b: Builder, x: Node, packed: Node, k: Node, *, align: str = "RIGHT_LEFT") -> Node:
    return _Band.from_operand(k, align).unpack(b, packed, *_get_matrix_dims(b, x), x)


@importer("MatrixSetDiagV2", "MatrixSetDiag", "BatchMatrixSetDiag")
def matrix_set_diag_v2(b: Builder, x: Node, packed: Node, k: Node | None = None) -> Node:
    return _Band.from_operand(k, "LEFT_LEFT").unpack(b, packed, *_get_matrix_dims(b, x), x)


@importer("MatrixDiagPartV3")
def matrix_diag_part(b: Builder, x: Node, k: Node, padding: Node, *, align: str = "RIGHT_LEFT") -> Node:
    return _Band.from_operand(k, align).pack(b, x, padding)


@importer("MatrixDiagPartV2", "MatrixDiagPart", "BatchMatrixDiagPart")
def matrix_diag_part_v2(b: Builder, x: Node, k: Node | None = None, padding: Node | None = None) -> Node:
    return _Band.from_operand(k, "LEFT_LEFT").pack(b, x, padding or b.const(0, x.dtype))


@importer("Diag")
def diag(b: Builder, x: Node) -> Node:
    return b.reshape(matrix_diag_v1(b, b.flatten(x)), b.get_dims(x) * 2)


@importer("DiagPart")
def diag_part(b: Builder, x: Node) -> Node:
    if x.rank % 2 or not x.rank:
        raise DiagnosticError(f"the input must have an even, nonzero rank; got {x.type}")
    half = b.get_dims(x)[: x.rank // 2]
    return b.reshape(einsum(b, "ii->i", b.reshape(x, [b.multiply_sizes(half)] * 2)), half)


@importer("MatrixBandPart", "BatchMatrixBandPart", any_rank=True)
def matrix_band_part(b: Builder, x: Node, below: Node, above: Node) -> Node:
    """A negative `below` or `above` retains that entire triangle."""
    row, column = _create_index_grid(b, *_get_matrix_dims(b, x))
    diagonal = b.sub(column, row)
    masks = [
        b.emit(LOGICAL_OR, b.binary(LESS, count, 0), b.emit(LESS_EQUAL, distance, b.to_int32(count)))
        for distance, count in ((b.emit(NEG, diagonal), below), (diagonal, above))
        if (count.scalar or 0) >= 0
    ]
    return b.select(masks[0] if len(masks) == 1 else b.emit(LOGICAL_AND, *masks), x, 0) if masks else x
