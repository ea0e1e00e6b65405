"""Top-k, argmax and argmin."""

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.types import I32, I64, INDEX_TYPES
from batchconv.ops import reduce as ops
from batchconv.readers.tensorflow.registry import importer


@importer("TopKV2", outputs=("values", "indices"))
def top_k(b: Builder, x: Node, k: Node, *, index_type: DType = I32) -> list[Node]:
    values, indices = b.emit_results(ops.TopK(), x, b.cast_lengths(k))
    return [values, b.cast(indices, index_type)]


@importer("TopK", outputs=("values", "indices"))
def top_k_v1(b: Builder, x: Node, *, k: int) -> list[Node]:
    return top_k(b, x, b.ints(k))


@importer("ApproxTopK", outputs=("values", "indices"))
def approximate_top_k(
    b: Builder, x: Node, *, k: int, reduction_dimension: int = -1, is_max_k: bool = True, aggregate_to_topk: bool = True
) -> list[Node]:
    """Compute the exact top-k, which meets any recall target."""
    if not aggregate_to_topk:
        raise DiagnosticError("aggregate_to_topk=False is not supported: the result size depends on the hardware")
    sign = 1 if is_max_k else -1
    values, indices = top_k(b, b.mul(b.move_axis(x, reduction_dimension, -1), sign), b.ints(k))
    return [b.move_axis(result, -1, reduction_dimension) for result in (b.mul(values, sign), indices)]


@importer("NthElement")
def nth_element(b: Builder, x: Node, n: Node, *, reverse: bool = False) -> Node:
    k = b.add(n, 1) if reverse else b.sub(b.to_scalar(b.get_dim(x, -1)), n)
    return b.index(top_k(b, x, k)[0], -1, -1)


def _register_arg_reduction(name: str, op: type[ops.ArgMax]) -> None:
    @importer(name)
    def arg_reduction(b: Builder, x: Node, axis: Node, *, output_type: DType = I64) -> Node:
        return b.cast(
            b.emit(op(output_type if output_type in INDEX_TYPES else I32), x, b.cast_lengths(axis)), output_type
        )


_register_arg_reduction("ArgMax", ops.ArgMax)
_register_arg_reduction("ArgMin", ops.ArgMin)
