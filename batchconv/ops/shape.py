"""Ops that read, make or rearrange shapes."""

import math

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Dim, DType, Node, Op, SymbolicDim, TensorType, frozen_op
from batchconv.ir.dims import (
    broadcast,
    can_equal,
    create_symbolic_shape,
    divide,
    is_static,
    multiply_dims,
    normalize_axis,
)
from batchconv.ir.options_table import OptionsTable, TypeCode, Vector
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import BF16, BOOL, C64, C128, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64
from batchconv.ops.common import (
    as_length,
    require_dtype,
    require_rank,
    require_ranked,
    require_same_dtype,
    to_ints,
)
from gpu_kernels import Array, ArrayModule

_NUMERIC_DTYPES = frozenset({BOOL, I8, I16, I32, I64, U8, U16, U32, U64, BF16, F16, F32, F64, C64, C128})


@frozen_op
class ShapeOf(Op):
    dtype: DType = I32
    name = "SHAPE"
    scale_constraint = ScaleConstraint.NO_REAL_OUTPUT
    reads_shape_only = True
    options_table = OptionsTable("ShapeOptions", dtype=TypeCode("outType"))
    any_rank = True

    def infer(self, x: Node) -> TensorType:
        return TensorType(self.dtype, (x.rank if x.type.ranked else SymbolicDim.create(),))

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return xp.asarray(x.shape, self.dtype)


@frozen_op
class ReshapeLike(Op):
    """Changes the shape, and preserves the elements and their order."""

    moves_data = is_view = any_rank = True


def _get_unranked_type(x: Node) -> TensorType:
    return TensorType(x.dtype, (), x.type.quant, ranked=False)


@frozen_op
class Reshape(ReshapeLike):
    name = "RESHAPE"
    scale_constraint = ScaleConstraint.SELECTS_INPUT

    def infer(self, x: Node, shape: Node) -> TensorType:
        require_dtype(shape, [I32], "shape")
        require_ranked(shape)
        require_rank(shape, 1, "shape")
        if not is_static(shape.shape):
            return _get_unranked_type(x)
        elements = shape.get_elements("shape")
        if elements.count(-1) > 1:
            raise DiagnosticError(f"only one dimension of {list(elements)} may be -1")
        dims = [as_length(None if element == -1 else element) for element in elements]
        dynamic_axes = [axis for axis, element in enumerate(elements) if element is None or element == -1]
        dynamic_axes = dynamic_axes or [axis for axis, dim in enumerate(dims) if isinstance(dim, SymbolicDim)]
        total = multiply_dims(x.shape) if x.type.ranked else SymbolicDim.create()
        if (
            len(dynamic_axes) == 1
            and (rest := multiply_dims(dims[: dynamic_axes[0]] + dims[dynamic_axes[0] + 1 :])) != 0
        ):
            if isinstance(total, int) and isinstance(rest, int) and total % rest:
                raise DiagnosticError(f"{x.type} cannot take the shape {list(elements)}")
            quotient = divide(total, rest)
            if isinstance(quotient, int) or elements[dynamic_axes[0]] in (None, -1):
                dims[dynamic_axes[0]] = quotient
        if not can_equal(total, multiply_dims(dims)):
            raise DiagnosticError(f"{x.type} cannot take the shape {list(elements)}")
        return x.type.replace_shape(tuple(dims))

    def evaluate(self, xp: ArrayModule, x: Array, shape: Array) -> Array:
        dims = to_ints(shape)
        if 0 in dims and -1 in dims:  # TensorFlow then excludes the zeros from both products
            missing = math.prod(filter(None, x.shape)) // -math.prod(filter(None, dims))
            dims = tuple(missing if dim == -1 else dim for dim in dims)
        return x.reshape(dims)


@frozen_op
class ExpandDims(ReshapeLike):
    name = "EXPAND_DIMS"
    scale_constraint = ScaleConstraint.SELECTS_INPUT

    def infer(self, x: Node, axis: Node) -> TensorType:
        if not x.type.ranked:
            return x.type
        if axis.ints is None:
            return x.type.replace_shape(create_symbolic_shape(x.rank + 1))
        position = normalize_axis(axis.require_int("axis"), x.rank + 1)
        return x.type.replace_shape((*x.shape[:position], 1, *x.shape[position:]))

    def evaluate(self, xp: ArrayModule, x: Array, axis: Array) -> Array:
        return xp.expand_dims(x, axis.item())


@frozen_op
class Squeeze(ReshapeLike):
    axes: tuple[int, ...]  # if empty, all axes of length 1; negative only if the rank is unknown
    name = "SQUEEZE"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    options_table = OptionsTable("SqueezeOptions", axes=Vector("squeezeDims"))

    def infer(self, x: Node) -> TensorType:
        if not x.type.ranked or not (self.axes or is_static(x.shape)):
            return _get_unranked_type(x)
        axes = [normalize_axis(axis, x.rank) for axis in self.axes] or [a for a, dim in enumerate(x.shape) if dim == 1]
        if not all(can_equal(x.shape[axis], 1) for axis in axes):
            raise DiagnosticError(f"axes {list(self.axes)} of {x.type} are not all of length 1")
        return x.type.replace_shape(tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes))

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return x.squeeze(self.axes or None)


@frozen_op
class Bitcast(Op):
    """Reinterprets the bytes as `dtype`. If the item sizes differ, a last axis is added or removed."""

    dtype: DType
    name = "BITCAST"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable(result_dtype_field="dtype")
    any_rank = discontinuous = True

    def infer(self, x: Node) -> TensorType:
        input_width, output_width = x.dtype.itemsize, self.dtype.itemsize
        if not _NUMERIC_DTYPES.issuperset((x.dtype, self.dtype)):
            raise DiagnosticError(f"only numbers can be read as another dtype; got {x.dtype} and {self.dtype}")
        if not x.type.ranked or input_width == output_width:
            return TensorType(self.dtype, x.shape, ranked=x.type.ranked)
        if input_width > output_width:
            return TensorType(self.dtype, (*x.shape, input_width // output_width))
        if not x.rank or not can_equal(x.shape[-1], output_width // input_width):
            raise DiagnosticError(f"the last axis of {x.type} must have {output_width // input_width} elements")
        return TensorType(self.dtype, x.shape[:-1])

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        input_width, output_width = x.dtype.itemsize, self.dtype.itemsize
        shape = (
            x.shape
            if input_width == output_width
            else (*x.shape, input_width // output_width)
            if input_width > output_width
            else x.shape[:-1]
        )
        return xp.ascontiguousarray(x).reshape(-1).view(self.dtype).reshape(shape)


@frozen_op
class Transpose(Op):
    name = "TRANSPOSE"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    moves_data = is_view = True

    def infer(self, x: Node, permutation: Node) -> TensorType:
        require_dtype(permutation, [I32], "permutation")
        if (axes := permutation.ints) is None:
            return x.type.replace_shape(create_symbolic_shape(x.rank))
        if sorted(axes) != list(range(x.rank)):
            raise DiagnosticError(f"{list(axes)} does not permute the axes of {x.type}")
        return x.type.replace_shape(tuple([x.shape[axis] for axis in axes]))

    def evaluate(self, xp: ArrayModule, x: Array, permutation: Array) -> Array:
        return x.transpose(to_ints(permutation))


@frozen_op
class BroadcastTo(Op):
    name = "BROADCAST_TO"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    moves_data = is_view = True

    def infer(self, x: Node, shape: Node) -> TensorType:
        if not is_static(shape.shape):
            return _get_unranked_type(x)
        target = tuple(map(as_length, shape.get_elements("shape")))
        merged = broadcast(x.shape, target)
        if len(merged) != len(target) or not all(map(can_equal, merged, target)):
            raise DiagnosticError(f"{x.type} does not broadcast to {list(target)}")
        return x.type.replace_shape(tuple(m if isinstance(m, int) else t for m, t in zip(merged, target)))

    def evaluate(self, xp: ArrayModule, x: Array, shape: Array) -> Array:
        return xp.broadcast_to(x, to_ints(shape))


@frozen_op
class Fill(Op):
    name = "FILL"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    data_operands = slice(1, 2)
    moves_data = True

    def infer(self, shape: Node, value: Node) -> TensorType:
        require_rank(shape, 1, "shape")
        require_rank(value, 0, "value")
        if not is_static(shape.shape):
            return _get_unranked_type(value)
        return value.type.replace_shape(tuple(map(as_length, shape.get_elements("shape"))))

    def evaluate(self, xp: ArrayModule, shape: Array, value: Array) -> Array:
        return xp.broadcast_to(value, to_ints(shape))


@frozen_op
class Range(Op):
    name = "RANGE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    data_operands = slice(0, 3)
    discontinuous = True

    def infer(self, start: Node, limit: Node, delta: Node) -> TensorType:
        for operand in (start, limit, delta):
            require_rank(operand, 0, "start, limit and delta")
        length: Dim = SymbolicDim.create()
        if start.is_constant and limit.is_constant and delta.is_constant:
            length = self._compute_length(start.value, limit.value, delta.value)
        elif start.ints == (0,) and delta.ints == (1,):
            length = as_length(limit.get_elements("limit")[0])
        return TensorType(require_same_dtype(start, limit, delta), (length,))

    def evaluate(self, xp: ArrayModule, start: Array, limit: Array, delta: Array) -> Array:
        return start + delta * xp.arange(self._compute_length(start, limit, delta)).astype(start.dtype)

    @staticmethod
    def _compute_length(start: Array, limit: Array, delta: Array) -> int:
        if delta.dtype.kind in "iu":
            steps = -((int(start) - int(limit)) // int(delta)) if delta else math.nan
        else:
            steps = float((limit - start) / delta)
        if not math.isfinite(steps) or (start != limit and (limit > start) != (delta > 0)):
            raise DiagnosticError(f"steps of {delta} never lead from {start} to {limit}")
        return math.ceil(steps)
