"""Concatenation, tiling, padding and one-hot encoding."""

import functools

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Dim, Node, Op, Shape, TensorType, frozen_op
from batchconv.ir.dims import normalize_axis, replace_axis, unify
from batchconv.ir.options_table import EnumCode, OptionsTable
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import I32
from batchconv.ops.common import (
    as_length,
    require_dtype,
    require_rank,
    require_same_dtype,
    to_ints,
)
from gpu_kernels import Array, ArrayModule


@frozen_op
class Concat(Op):
    axis: int  # not negative
    name = "CONCATENATION"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    has_float16_constants = True
    options_table = OptionsTable("ConcatenationOptions", axis="axis")
    data_operands = slice(None)
    moves_data = True

    def infer(self, *parts: Node) -> TensorType:
        require_same_dtype(*parts)
        length: Dim = 0
        for part in parts:
            require_rank(part, parts[0].rank, "operands")
            length = length + part.shape[self.axis]
        rest = functools.reduce(unify, (replace_axis(part.shape, self.axis, 1) for part in parts))
        return parts[0].type.replace_shape(replace_axis(rest, self.axis, length))

    def evaluate(self, xp: ArrayModule, *parts: Array) -> Array:
        return xp.concatenate(parts, self.axis)


@frozen_op
class Pack(Op):
    count: int
    axis: int  # not negative
    name = "PACK"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    options_table = OptionsTable("PackOptions", count="valuesCount", axis="axis")
    data_operands = slice(None)
    moves_data = True

    def infer(self, *parts: Node) -> TensorType:
        require_same_dtype(*parts)
        shape = functools.reduce(unify, (part.shape for part in parts))
        return parts[0].type.replace_shape((*shape[: self.axis], self.count, *shape[self.axis :]))

    def evaluate(self, xp: ArrayModule, *parts: Array) -> Array:
        return xp.stack(parts, self.axis)


@frozen_op
class Tile(Op):
    name = "TILE"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    moves_data = True

    def infer(self, x: Node, multiples: Node) -> TensorType:
        if len(counts := multiples.get_elements("multiples")) != x.rank:
            raise DiagnosticError(f"multiples has {len(counts)} elements for the {x.rank} axes of {x.type}")
        return x.type.replace_shape(tuple(dim * as_length(count) for dim, count in zip(x.shape, counts)))

    def evaluate(self, xp: ArrayModule, x: Array, multiples: Array) -> Array:
        return xp.tile(x, to_ints(multiples))


def compute_padded_shape(x: Node, paddings: Node) -> Shape:
    if len(amounts := paddings.get_elements("paddings")) != 2 * x.rank:
        raise DiagnosticError(f"paddings must be a pair for each axis of {x.type}; got {paddings.type}")
    pairs = zip(x.shape, amounts[::2], amounts[1::2])
    return tuple(dim + (as_length(before) + as_length(after)) for dim, before, after in pairs)


@frozen_op
class Pad(Op):
    """Pads with zeros."""

    name = "PAD"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    is_channelwise = True
    moves_data = True

    def infer(self, x: Node, paddings: Node, *_: Node) -> TensorType:
        return x.type.replace_shape(compute_padded_shape(x, paddings))

    def evaluate(self, xp: ArrayModule, x: Array, paddings: Array, value: Array = 0) -> Array:
        pairs = paddings.tolist()
        result = xp.full([before + dim + after for dim, (before, after) in zip(x.shape, pairs)], value, x.dtype)
        result[tuple(slice(before, before + dim) for dim, (before, _) in zip(x.shape, pairs))] = x
        return result


@frozen_op
class PadWith(Pad):
    """Pads with its third operand, a scalar."""

    name = "PADV2"
    is_channelwise = False  # a gain would not apply to the padding value
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    data_operands = slice(0, 3, 2)


@frozen_op
class MirrorPad(Op):
    symmetric: bool = False  # whether the edge itself is repeated
    name = "MIRROR_PAD"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    is_channelwise = True
    options_table = OptionsTable("MirrorPadOptions", symmetric=EnumCode("mode", {False: 0, True: 1}))
    moves_data = True

    def infer(self, x: Node, paddings: Node) -> TensorType:
        shape = compute_padded_shape(x, paddings)
        for position, amount in enumerate(paddings.ints or ()):
            if isinstance(dim := x.shape[position // 2], int):
                self._check_padding(dim, amount)
        return x.type.replace_shape(shape)

    def _check_padding(self, dim: int, amount: int) -> None:
        if amount and not 0 < amount < dim + self.symmetric:
            raise DiagnosticError(f"an axis of length {dim} cannot be mirrored by {amount}")

    def evaluate(self, xp: ArrayModule, x: Array, paddings: Array) -> Array:
        for position, amount in enumerate(to_ints(paddings)):
            self._check_padding(x.shape[position // 2], amount)
        return xp.pad(x, paddings.tolist(), "symmetric" if self.symmetric else "reflect")


@frozen_op
class OneHot(Op):
    axis: int = -1
    name = "ONE_HOT"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable("OneHotOptions", axis="axis")
    data_operands = slice(2, 4)
    moves_data = True

    def infer(self, indices: Node, depth: Node, on: Node, off: Node) -> TensorType:
        require_dtype(depth, [I32], "depth")
        for operand in (depth, on, off):
            require_rank(operand, 0, "depth and values")
        require_same_dtype(on, off)
        axis = normalize_axis(self.axis, indices.rank + 1)
        length = as_length(depth.get_elements("depth")[0])
        return on.type.replace_shape((*indices.shape[:axis], length, *indices.shape[axis:]))

    def evaluate(self, xp: ArrayModule, indices: Array, depth: Array, on: Array, off: Array) -> Array:
        return xp.moveaxis(xp.where(indices[..., None] == xp.arange(depth.item()), on, off), -1, self.axis)
