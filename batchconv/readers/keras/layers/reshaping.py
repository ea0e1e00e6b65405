"""Layers that rearrange elements."""

from typing import Any

from batchconv.builder import Size
from batchconv.decompositions.resize import resize
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.common import require_rank
from batchconv.ops.concatenation import Tile
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.formulas import is_channels_first, repeat_elements
from batchconv.readers.keras.registry import expand_ranks, layer, to_int, to_list


@layer("Reshape")
def reshape(c: Call, x: Node, *, target_shape: list[int]) -> Node:
    batch, *rest = c.b.get_dims(x)
    sizes: list[Size] = [*target_shape]
    if -1 in target_shape and isinstance(total := c.b.multiply_sizes(rest), int):
        sizes[target_shape.index(-1)] = -total // int(c.b.multiply_sizes(sizes))  # type: ignore[arg-type]
    is_batch_inferable = (
        isinstance(c.b.multiply_sizes(rest), int) and c.b.multiply_sizes(sizes) == c.b.multiply_sizes(rest) != 0
    )
    return c.b.reshape(x, [-1 if is_batch_inferable else batch, *sizes])


@layer("Flatten")
def flatten(c: Call, x: Node, *, data_format: str | None = None) -> Node:
    x = c.b.move_axis(x, 1, -1) if is_channels_first(data_format) and x.rank > 1 else x
    return reshape(c, x, target_shape=[-1])


@layer("Permute")
def permute(c: Call, x: Node, *, dims: list[int]) -> Node:
    return c.b.transpose(x, [0, *dims])


@layer("RepeatVector")
def repeat_vector(c: Call, x: Node, *, n: int) -> Node:
    require_rank(x, 2, "input")
    return c.b.emit(Tile(), c.b.expand_dims(x, 1), c.b.ints([1, n, 1]))


def _parse_margins(x: Node, amounts: Any) -> list[list[int]]:
    """Parse `amounts` into a [before, after] pair for each spatial axis of `x`."""
    pairs = [to_list(pair, 2) for pair in ([amounts] if x.rank == 3 else to_list(amounts, x.rank - 2))]
    if len(pairs) != x.rank - 2 or not all(len(pair) == 2 and min(pair) >= 0 for pair in pairs):
        raise DiagnosticError(
            f"expected a non-negative [before, after] pair for each spatial axis of {x.type}; got {amounts}"
        )
    return pairs


@layer(*expand_ranks("ZeroPadding{}"))
def zero_padding(c: Call, x: Node, *, padding: Any, data_format: str | None = None) -> Node:
    amounts = [[0, 0], *_parse_margins(x, padding), [0, 0]]
    return c.b.apply_channels_last(x, is_channels_first(data_format), lambda x: c.b.pad(x, amounts))


@layer(*expand_ranks("Cropping{}"))
def cropping(c: Call, x: Node, *, cropping: Any, data_format: str | None = None) -> Node:
    for axis, (before, after) in enumerate(_parse_margins(x, cropping), 1 + is_channels_first(data_format)):
        x = c.b.narrow(x, axis, before, -after or None) if before or after else x
    return x


@layer(*expand_ranks("UpSampling{}"))
def up_sampling(c: Call, x: Node, *, size: Any, interpolation: str = "nearest", data_format: str | None = None) -> Node:
    b, factors = c.b, list(map(to_int, to_list(size, x.rank - 2)))

    def upsample(x: Node) -> Node:
        if x.rank == 4 and (x.dtype == F32 or interpolation != "nearest"):
            lengths = [b.multiply_sizes([length, factor]) for length, factor in zip(b.get_dims(x)[1:], factors)]
            return resize(b, x, lengths, interpolation)
        for axis, factor in enumerate(factors, 1):
            x = repeat_elements(b, x, factor, axis)
        return x

    if interpolation == "bilinear" and c.version < (2, 4):
        c.b.remarks.warn(
            f"{c.layer.origin} samples at pixel centres, as in TensorFlow 2. In TensorFlow 1 it used corners."
        )
    return b.apply_channels_last(x, is_channels_first(data_format), upsample)
