"""Range analysis that proves that the values of an int64 tensor fit int32."""

from batchconv.ir import GetResult, Node
from batchconv.ir.types import BOOL, I8, I16, I32, U8, U16
from batchconv.ops.elementwise import FLOOR_MOD, MAXIMUM, MINIMUM, Cast
from batchconv.ops.indexing import Where
from batchconv.ops.reduce import ArgMax
from batchconv.ops.shape import Range, ShapeOf

_MAX_VISITED_NODES = 64
_BOUNDED_BY_OPERANDS = {MAXIMUM.name, MINIMUM.name, Range.name}


def is_in_int32_range(node: Node) -> bool:
    """Return whether a search of at most `_MAX_VISITED_NODES` producers proves that the values of `node` fit int32."""
    pending = [node]
    for visited, x in enumerate(pending):
        op = (source := x.inputs[0] if isinstance(x.op, GetResult) else x).op
        if visited > _MAX_VISITED_NODES:
            return False
        if x.dtype in (BOOL, I8, U8, I16, U16, I32) or isinstance(op, ShapeOf | ArgMax | Where):
            continue
        if x.dtype.kind not in "iu":
            return False
        if (value := x.value) is not None:
            if value.size and not -(2**31) <= int(value.min()) <= int(value.max()) < 2**31:
                return False
        elif isinstance(op, Cast) and x.dtype.kind == "u" and source.inputs[0].dtype.kind == "i":
            return False  # a negative number wraps around
        elif op.moves_data or op.name in _BOUNDED_BY_OPERANDS or isinstance(op, Cast):
            pending += source.inputs[op.data_operands]
        elif op == FLOOR_MOD:
            pending.append(source.inputs[1])
        elif x.symbolic_value is None or not all(_is_int32_element(element) for element in x.symbolic_value.flat):
            return False
    return True


def _is_int32_element(element: object) -> bool:
    """Return whether `element` fits int32. Symbolic dimensions do, because LiteRT stores them in 32 bits."""
    return abs(element) < 2**31 if isinstance(element, int) else element is not None
