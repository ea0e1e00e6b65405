"""Layers that merge several tensors, and their masks."""

import functools
import string
from collections.abc import Sequence
from typing import Any

from batchconv.builder import Builder
from batchconv.decompositions.einsum import einsum
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import normalize_axis
from batchconv.ir.types import BOOL, F32
from batchconv.ops import elementwise as ops
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.formulas import expand_mask, normalize_l2, promote_operands, promote_product_operands
from batchconv.readers.keras.registry import Tensor, layer, to_list

_MASK_OR_VERSION = (3, 4)  # from this version, masks merge with OR; earlier, with AND
_OPS = {
    "Add": ops.ADD,
    "Average": ops.ADD,
    "Subtract": ops.SUB,
    "Multiply": ops.MUL,
    "Maximum": ops.MAXIMUM,
    "Minimum": ops.MINIMUM,
}


def _merge_masks(c: Call, masks: Sequence[Node | None]) -> Node | None:
    present = [mask for mask in masks if mask is not None]
    if not present or (c.version >= _MASK_OR_VERSION and len(present) < len(masks)):
        return None
    return functools.reduce(
        functools.partial(c.b.emit, ops.LOGICAL_OR if c.version >= _MASK_OR_VERSION else ops.LOGICAL_AND), present
    )


@layer(*_OPS)
def merge(c: Call, inputs: list[Any]) -> Tensor:
    b, op, masks = c.b, _OPS[c.layer.kind], c.masks["inputs"]
    operands = promote_operands(b, *inputs)
    rank = max(x.rank for x in operands)
    operands = [b.expand_dims(x, *range(1, 1 + rank - x.rank)) if x.rank else x for x in operands]
    masks = [None] * len(operands) if not isinstance(masks, list) else masks
    mask = _merge_masks(c, masks)
    if c.version >= _MASK_OR_VERSION and any(masks) and op in (ops.MUL, ops.MAXIMUM, ops.MINIMUM):
        total = _reduce_unmasked(b, op, operands, [mask and expand_mask(b, mask, rank) for mask in masks])
        return Tensor(b.select(expand_mask(b, mask, rank), total, 0) if mask and op is ops.MUL else total, mask)
    total = functools.reduce(functools.partial(b.binary, op), operands)
    return Tensor(b.div(b.cast(total, F32), len(operands)) if c.layer.kind == "Average" else total, mask)


def _reduce_unmasked(b: Builder, op: ops.Binary, operands: list[Node], masks: list[Node | None]) -> Node:
    if op is ops.MUL:
        return functools.reduce(b.mul, [b.select(mask, x, 1) if mask else x for x, mask in zip(operands, masks)])
    total, merged_mask = operands[0], masks[0]
    for x, mask in zip(operands[1:], masks[1:]):
        x = b.select(mask, x, total) if mask else x
        total = b.emit(op, b.select(merged_mask, total, x) if merged_mask else total, x)
        merged_mask = b.emit(ops.LOGICAL_OR, merged_mask, mask) if merged_mask and mask else None
    return total


@layer("Concatenate")
def concatenate(c: Call, inputs: list[Any], *, axis: int) -> Tensor:
    b, masks = c.b, c.masks["inputs"]
    operands = promote_operands(b, *inputs) if isinstance(inputs, list) else [inputs]
    concatenated = b.concat(operands, axis)
    if len(operands) == 1 or not any(masks):
        return Tensor(concatenated, masks if isinstance(masks, Node) else masks and masks[0])
    if any(mask and mask.rank != concatenated.rank - 1 for mask in masks):
        raise DiagnosticError(
            f"each mask must cover all axes but the last, so its rank must be {concatenated.rank - 1}"
        )
    full_masks = [mask or b.full(b.get_dims(x)[:-1], True, BOOL) for x, mask in zip(operands, masks)]
    position = normalize_axis(axis, concatenated.rank)
    return Tensor(
        concatenated,
        _merge_masks(c, full_masks) if position == concatenated.rank - 1 else b.concat(full_masks, position),
    )


@layer("Dot")
def dot(c: Call, inputs: list[Node], *, axes: Any, normalize: bool = False) -> Node:
    terms, labels = [], []
    inputs = (
        [c.b.cast(x, F32) for x in inputs]
        if normalize
        else (promote_product_operands if c.keras3 else promote_operands)(c.b, *inputs)
    )
    for x, axis, letters in zip(
        inputs, to_list(axes, 2), (string.ascii_lowercase, string.ascii_uppercase), strict=True
    ):
        axis = normalize_axis(axis, x.rank)
        terms.append(
            normalize_l2(c.b, x, [axis], 1e-14 if c.version >= _MASK_OR_VERSION else 1e-12) if normalize else x
        )
        labels.append(
            "".join("z" if index == 0 else "y" if index == axis else letters[index] for index in range(x.rank))
        )
    result = "z" + "".join(term[1:].replace("y", "") for term in labels)
    product = einsum(c.b, f"{labels[0]},{labels[1]}->{result}", *terms)
    return product if product.rank > 1 else c.b.expand_dims(product, 1)
