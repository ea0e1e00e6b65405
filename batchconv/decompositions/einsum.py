"""Einstein summation as matrix products, with no more transposes and reshapes than it needs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from batchconv.builder.array_builder import Builder, Size
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import can_equal
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.reduce import SUM

_ELLIPSIS = "..."
_FIRST_UNNAMED = 0xE000  # the axes under an ellipsis are labelled from Unicode's private area


class _Term(NamedTuple):
    tensor: Node
    labels: str  # one for each axis


def einsum(b: Builder, equation: str, *operands: Node) -> Node:
    """`equation` is as for `numpy.einsum`. Operands are contracted from left to right."""
    subscripts, result = _parse_equation(equation, operands)
    terms = [_extract_diagonals(b, _Term(x, labels)) for x, labels in zip(operands, subscripts)]
    total = terms[0]
    for position, term in enumerate(terms[1:], 2):
        required_labels = result + "".join(subscripts[position:])
        total = _multiply_terms(
            b,
            _reduce_unused_axes(b, total, required_labels + term.labels),
            _reduce_unused_axes(b, term, required_labels + total.labels),
            required_labels,
        )
    return _transpose_term(b, _reduce_unused_axes(b, total, result), result)


def _parse_equation(equation: str, operands: Sequence[Node]) -> tuple[list[str], str]:
    left, arrow, result = "".join(equation.split()).partition("->")
    raw_subscripts = left.split(",")
    ellipsis_ranks = [x.rank - len(labels.replace(_ELLIPSIS, "")) for x, labels in zip(operands, raw_subscripts)]
    if not arrow:
        result = _ELLIPSIS + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))

    def expand_ellipsis(labels: str, count: int) -> str:
        return labels.replace(_ELLIPSIS, "".join(chr(_FIRST_UNNAMED + n) for n in reversed(range(count))), 1)

    subscripts, result = (
        list(map(expand_ellipsis, raw_subscripts, ellipsis_ranks)),
        expand_ellipsis(result, max(ellipsis_ranks, default=0)),
    )
    all_labels = "".join(subscripts)
    ranks_fit = len(raw_subscripts) == len(operands) and [len(labels) for labels in subscripts] == [
        x.rank for x in operands
    ]
    if not ranks_fit or "." in all_labels or len(set(result)) < len(result) or not set(result) <= set(all_labels):
        raise DiagnosticError(f"the equation {equation!r} does not fit {', '.join(str(x.type) for x in operands)}")
    return subscripts, result


def _filter_labels(labels: str, included: Collection[str]) -> str:
    return "".join(label for label in labels if label in included)


def _exclude_labels(labels: str, excluded: Collection[str]) -> str:
    return "".join(label for label in labels if label not in excluded)


def _transpose_term(b: Builder, term: _Term, labels: str) -> Node:
    return term.tensor if labels == term.labels else b.transpose(term.tensor, list(map(term.labels.index, labels)))


def _get_sizes(b: Builder, term: _Term, labels: str) -> list[Size]:
    return [b.get_dim(term.tensor, term.labels.index(label)) for label in labels]


def _group_axes(b: Builder, term: _Term, groups: Sequence[str]) -> Node:
    """Reshape `term` to one axis for each of `groups`. An empty group has length 1."""
    x = _transpose_term(b, term, "".join(groups))
    if all(len(group) == 1 for group in groups):
        return x
    return b.reshape(x, [b.multiply_sizes(_get_sizes(b, term, group)) for group in groups])


def _reduce_unused_axes(b: Builder, term: _Term, used_labels: str) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in used_labels]
    return _Term(b.reduce(SUM, term.tensor, axes), _filter_labels(term.labels, used_labels)) if axes else term


def _extract_diagonals(b: Builder, term: _Term) -> _Term:
    """Extract the diagonal for each repeated label, as a strided slice of the two merged axes."""
    x, labels = term
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first, last = labels.index(repeated), labels.rindex(repeated)
        if not can_equal(x.shape[first], x.shape[last]):
            raise DiagnosticError(f"axes {first} and {last} of {x.type} have one label and different lengths")
        x = b.move_axis(x, last, first + 1)
        sizes = b.get_dims(x)
        side = sizes[first]
        merged = b.reshape(x, [*sizes[:first], b.multiply_sizes([side, side]), *sizes[first + 2 :]])
        if isinstance(side, int):
            x = b.narrow(merged, first, step=side + 1)
        else:
            x = b.gather(merged, b.mul(b.arange(side), b.add(side, 1)), first)
        labels = labels[:last] + labels[last + 1 :]
    return _Term(x, labels)


def _multiply_terms(b: Builder, x: _Term, y: _Term, required_labels: str) -> _Term:
    """Multiply `x` and `y`, and sum over shared labels not in `required_labels`.

    Follow its order if that adds no transpose.
    """
    shared = _filter_labels(x.labels, y.labels)
    if not _exclude_labels(shared, required_labels):
        labels = _filter_labels("".join(dict.fromkeys(required_labels)), x.labels + y.labels)
        left, right = (
            _group_axes(b, term, [_filter_labels(label, term.labels) for label in labels]) for term in (x, y)
        )
        return _Term(b.mul(left, right), labels)
    first_free = _filter_labels(required_labels, _exclude_labels(x.labels + y.labels, shared))[:1]
    if x.tensor.is_constant or (not y.tensor.is_constant and first_free not in x.labels):
        x, y = y, x  # constant weights must be the second operand to become FULLY_CONNECTED
    batch, depth = (
        _filter_labels(_filter_labels(x.labels, shared), required_labels),
        _exclude_labels(_filter_labels(x.labels, shared), required_labels),
    )
    rows, columns = _exclude_labels(x.labels, shared), _exclude_labels(y.labels, shared)
    transpose_x = bool(rows) and x.labels == batch + depth + rows and not y.tensor.is_constant
    transpose_y = bool(columns) and y.labels[-1] in depth
    # Against a single matrix, the rows can keep their axes.
    row_groups = (
        [rows] if batch or transpose_x or not 0 < len(rows) < b.target.get_kernel(BatchMatMul).max_rank else [*rows]
    )
    left = _group_axes(b, x, [*batch, depth, rows] if transpose_x else [*batch, *row_groups, depth])
    right = _group_axes(b, y, [*batch, columns, depth] if transpose_y else [*batch, depth, columns])
    product = b.emit(BatchMatMul(transpose_x, transpose_y), left, right)
    if any(len(group) != 1 for group in (*row_groups, columns)):
        batch_sizes = [b.get_dim(product, axis) for axis in range(len(batch))]
        product = b.reshape(product, [*batch_sizes, *_get_sizes(b, x, rows), *_get_sizes(b, y, columns)])
    return _Term(product, batch + rows + columns)
