"""Matchers and emit helpers that several rule modules share."""

from collections.abc import Callable, Iterator, Sequence
from weakref import WeakKeyDictionary

from batchconv.builder import Builder
from batchconv.ir import Graph, Node, Shape, SymbolicDim
from batchconv.ir.types import F32
from batchconv.ops import elementwise
from batchconv.ops.elementwise import ADD, ATAN2, MAXIMUM, MINIMUM, MUL, Binary, Cast, Gelu, LeakyRelu, Unary
from batchconv.ops.reduce import MEAN, REDUCE_ALL, REDUCE_ANY, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, SUM
from gpu_kernels import HostArray

UNARY_OPS: list[Unary | type] = [Cast, Gelu, LeakyRelu]
UNARY_OPS += [op for op in vars(elementwise).values() if isinstance(op, Unary)]
BINARY_OPS = tuple(op for op in vars(elementwise).values() if isinstance(op, Binary))
BROADCASTING_OPS = tuple(op for op in BINARY_OPS if op is not ATAN2)
REDUCTIONS = (SUM, MEAN, REDUCE_PROD, REDUCE_MAX, REDUCE_MIN, REDUCE_ANY, REDUCE_ALL)


_MAX_SCANNED_ELEMENTS = 1 << 16  # the size limit of a folded FILL
_COMMUTATIVE = {ADD.name, MUL.name, MAXIMUM.name, MINIMUM.name}


def iterate_operand_orders(node: Node) -> Iterator[tuple[Node, ...]]:
    """Yield the operands of the binary `node`, then the swapped operands if its op is commutative."""
    yield node.inputs
    if node.op.name in _COMMUTATIVE:
        yield node.inputs[::-1]


def get_small_value(node: Node) -> HostArray | None:
    """Return the value of `node` if it is an unquantized constant of 1 to `_MAX_SCANNED_ELEMENTS` elements."""
    if node.constant_data is None or not 0 < node.constant_data.size <= _MAX_SCANNED_ELEMENTS or node.type.quant:
        return None
    return node.value


def get_splat_value(node: Node) -> float | None:
    """Return the scalar that all elements of `node` equal, if it is a small, unquantized constant."""
    if (value := get_small_value(node)) is None:
        return None
    first: float = value.item(0)
    return first if value.size == 1 or (value.item(-1) == first and (value == first).all()) else None


def match_scalar_operand(node: Node, op: Binary) -> tuple[Node, float] | None:
    """Return `(x, number)` if `node` is `op(x, number)` with no activation and has the shape of `x`."""
    if node.op == op:
        for x, y in iterate_operand_orders(node):
            if y.is_constant and x.shape == node.shape and (number := get_splat_value(y)) is not None:
                return (x, number) if node.type.ranked or not y.rank else None
    return None


def match_constant_operand(node: Node) -> tuple[Node, Node] | None:
    """Return the computed and the constant operand of `node`. Only a commutative op may have the constant first."""
    x, y = node.inputs
    if y.constant_data is not None:
        return x, y
    return (y, x) if x.constant_data is not None and node.op.name in _COMMUTATIVE else None


def is_broadcastable_to(operand: Node, x: Node) -> bool:
    """Return whether `operand` broadcasts against `x` without changing the shape of `x`, for any run-time shape."""
    if not x.type.ranked or operand.rank > x.rank:
        return operand.type.ranked and not operand.rank
    return all(dim == 1 or dim == other for dim, other in zip(operand.shape[::-1], x.shape[::-1]))


def has_float_operands(node: Node) -> bool:
    """Return whether `node` is float32 and not hybrid. An op with quantized weights must stay as declared."""
    return node.dtype == F32 and not any([x.type.quant for x in node.inputs])


def apply_fused_activation(b: Builder, x: Node, like: Node) -> Node:
    """Apply the fused activation, if any, of the binary node `like` to its replacement `x`."""
    assert isinstance(like.op, Binary)
    return b.emit(like.op.activation, x) if like.op.activation else x


def get_constant_shape(shape: Shape) -> list[int] | None:
    """Return `shape` as a constant RESHAPE operand, or None if one inferred dimension (-1) cannot express it."""
    dims = [-1 if isinstance(dim, SymbolicDim) else dim for dim in shape]
    return dims if dims.count(-1) <= (0 not in dims) else None


def reshape_like(b: Builder, x: Node, node: Node) -> Node | None:
    dims = get_constant_shape(node.shape)
    return None if dims is None else b.reshape(x, dims)


def emit_like(b: Builder, node: Node, operands: Sequence[Node]) -> Node:
    """Emit `node` again, with `operands` as the operands of its producer."""
    result = b.emit(node.producer.op, *operands)
    return result if node.producer is node else b.emit(node.op, result)


def skip_cast(b: Builder, cast: Node) -> Node:
    """Return the operand of `cast`, and transfer the use count of `cast` to it."""
    x = cast.inputs[0]
    b.use_counts[x] = max(b.use_counts[x], b.use_counts[cast])
    return x


def cache_per_graph[T](analyze: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Memoize the analysis `analyze` by graph, so that a sweep runs it once."""
    cache: WeakKeyDictionary[Graph, T] = WeakKeyDictionary()
    return lambda graph: cache[graph] if graph in cache else cache.setdefault(graph, analyze(graph))
