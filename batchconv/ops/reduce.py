"""Reductions, ARG_MAX, ARG_MIN and top-k."""

from dataclasses import field

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, Op, TensorType, frozen_op
from batchconv.ir.dims import create_symbolic_shape, normalize_axis, replace_axis
from batchconv.ir.options_table import OptionsTable, TypeCode
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F64, FLOATS, I32, I64
from batchconv.ops.common import as_length, require_dtype, to_ints
from gpu_kernels import Array, ArrayModule


@frozen_op
class Reduce(Op):
    name: str
    function: str = field(compare=False)  # NumPy's name for it
    scale_constraint: ScaleConstraint = field(compare=False)
    keep_dims: bool = False
    has_wide_range: bool = field(compare=False, default=False)
    is_linear: bool = field(compare=False, default=False)
    options_table = OptionsTable("ReducerOptions", keep_dims="keepDims")

    def infer(self, x: Node, axes: Node) -> TensorType:
        require_dtype(axes, [I32], "axes")
        if axes.ints is None:
            if self.keep_dims or not x.rank:
                return TensorType(x.dtype, create_symbolic_shape(x.rank))
            if axes.shape in ((), (1,)):
                return TensorType(x.dtype, create_symbolic_shape(x.rank - 1))
            return TensorType(x.dtype, (), ranked=False)  # axes may repeat
        reduced = {normalize_axis(axis, x.rank) for axis in axes.ints}
        result_axes = [(axis, dim) for axis, dim in enumerate(x.shape) if self.keep_dims or axis not in reduced]
        return TensorType(x.dtype, tuple(1 if axis in reduced else dim for axis, dim in result_axes))

    def evaluate(self, xp: ArrayModule, x: Array, axes: Array) -> Array:
        reduced_axes = tuple({normalize_axis(axis, x.ndim) for axis in to_ints(axes)})
        if self.function in ("sum", "mean"):
            accumulator_dtype = F64 if x.dtype in FLOATS else None
            total = xp.sum(x, reduced_axes, dtype=accumulator_dtype, keepdims=self.keep_dims)
            count = x.size // max(total.size, 1)
            if self.function == "sum":
                return total
            return (total - xp.fmod(total, count)) // count if x.dtype.kind in "iu" else total / count
        if not x.size and self.function in ("min", "max"):
            low, high = (-xp.inf, xp.inf) if x.dtype in FLOATS else (xp.iinfo(x.dtype).min, xp.iinfo(x.dtype).max)
            return xp.full_like(x.sum(reduced_axes, keepdims=self.keep_dims), high if self.function == "min" else low)
        return getattr(xp, self.function)(x, reduced_axes, keepdims=self.keep_dims)


SUM = Reduce("SUM", "sum", ScaleConstraint.INDEPENDENT, is_linear=True)
MEAN = Reduce("MEAN", "mean", ScaleConstraint.INDEPENDENT, is_linear=True)
REDUCE_PROD = Reduce("REDUCE_PROD", "prod", ScaleConstraint.INDEPENDENT, has_wide_range=True)
REDUCE_MAX = Reduce("REDUCE_MAX", "max", ScaleConstraint.SELECTS_INPUT)
REDUCE_MIN = Reduce("REDUCE_MIN", "min", ScaleConstraint.SELECTS_INPUT)
REDUCE_ANY = Reduce("REDUCE_ANY", "any", ScaleConstraint.UNQUANTIZED)
REDUCE_ALL = Reduce("REDUCE_ALL", "all", ScaleConstraint.UNQUANTIZED)


@frozen_op
class ArgMax(Op):
    dtype: DType = I64
    name = "ARG_MAX"
    scale_constraint = ScaleConstraint.NO_REAL_OUTPUT
    options_table = OptionsTable("ArgMaxOptions", dtype=TypeCode("outputType"))
    discontinuous = True

    def infer(self, x: Node, axis: Node) -> TensorType:
        if not axis.is_constant:
            return TensorType(self.dtype, create_symbolic_shape(x.rank - 1))
        return TensorType(self.dtype, replace_axis(x.shape, normalize_axis(axis.require_int("axis"), x.rank)))

    def evaluate(self, xp: ArrayModule, x: Array, axis: Array) -> Array:
        return x.argmax(axis.item())


@frozen_op
class ArgMin(ArgMax):
    name = "ARG_MIN"
    scale_constraint = ScaleConstraint.NO_REAL_OUTPUT
    options_table = OptionsTable("ArgMinOptions", dtype=TypeCode("outputType"))

    def evaluate(self, xp: ArrayModule, x: Array, axis: Array) -> Array:
        return x.argmin(axis.item())


@frozen_op
class TopK(Op):
    """The largest values of the last axis in descending order, and their indices. Ties go to the lowest index."""

    name = "TOPK_V2"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    discontinuous = True

    def infer(self, x: Node, k: Node) -> TensorType:
        require_dtype(k, [I32], "k")
        count = as_length(k.get_elements("k")[0])
        if not x.rank or (isinstance(count, int) and isinstance(x.shape[-1], int) and count > x.shape[-1]):
            raise DiagnosticError(f"the last axis of {x.type} does not hold {count} values")
        shape = (*x.shape[:-1], count)
        return TensorType.from_results(x.type.replace_shape(shape), TensorType(I32, shape))

    def evaluate(self, xp: ArrayModule, x: Array, k: Array) -> Array:
        if not 0 <= k.item() <= x.shape[-1]:
            raise IndexError(f"k is {k.item()} for an axis of length {x.shape[-1]}")
        ascending = xp.argsort(x[..., ::-1], axis=-1, kind="stable")
        indices = x.shape[-1] - 1 - ascending[..., ::-1][..., : k.item()]
        return xp.take_along_axis(x, indices, -1), indices.astype(I32)
