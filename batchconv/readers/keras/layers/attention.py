"""Attention layers."""

import functools
import string
from collections.abc import Sequence
from typing import Any

from batchconv.builder import Builder
from batchconv.decompositions.einsum import einsum
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import BOOL, F32
from batchconv.ops import elementwise as ops
from batchconv.ops.reduce import SUM
from batchconv.readers.keras.activations import softmax
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.formulas import expand_mask, repeat_elements
from batchconv.readers.keras.layers.core import MASKED_SCORE
from batchconv.readers.keras.registry import Config, Tensor, layer, to_list


def _compute_relative_positions(b: Builder, query: Node, value: Node) -> Node:
    """Return query index minus value index, with shape [1, queries, values]."""
    rows, columns = b.arange(b.get_dim(query, 1)), b.arange(b.get_dim(value, 1))
    return b.sub(b.expand_dims(rows, 0, 2), b.expand_dims(columns, 0, 1))


def _combine_masks(b: Builder, masks: Sequence[Node | None]) -> Node | None:
    present = [b.cast(mask, BOOL) for mask in masks if mask is not None]
    return functools.reduce(functools.partial(b.emit, ops.LOGICAL_AND), present) if present else None


def _compute_attention_weights(
    c: Call, scores: Node, mask: Node | None, axes: Sequence[int], zeroes_masked: bool
) -> Node:
    """Return the softmax of `scores` over `axes`. A fully masked row is zero if `zeroes_masked`, else uniform."""
    b = c.b
    if mask is None:
        return softmax(b, scores, axes)
    if c.keras3:
        probabilities = softmax(b, b.select(mask, scores, MASKED_SCORE), axes)
        return b.select(mask, probabilities, 0) if zeroes_masked else probabilities
    return softmax(b, b.add(scores, b.mul(b.sub(1, b.cast(mask, F32)), MASKED_SCORE)), axes)


def _list_projection_weights(config: Config) -> list[str]:
    owners = ["query", "key", *["gate"] * bool(config.get("use_gate")), "value", "output"]
    roles = ["kernel", "bias"] if config.get("use_bias", True) else ["kernel"]
    return [f"{owner}_dense/{role}" for owner in owners for role in roles]


@layer(
    "MultiHeadAttention",
    "GroupedQueryAttention",
    "GroupQueryAttention",
    weights=_list_projection_weights,
    ignores="num_heads value_dim use_bias output_shape query_shape key_shape value_shape flash_attention "
    "num_query_heads num_key_value_heads",
)
def multi_head_attention(
    c: Call,
    query: Node,
    value: Node,
    key: Node | None = None,
    query_mask: Node | None = None,
    value_mask: Node | None = None,
    key_mask: Node | None = None,
    attention_mask: Node | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    *,
    dropout: float,
    key_dim: int = 0,
    head_dim: int = 0,
    attention_axes: Any = None,
    use_gate: bool = False,
    sliding_window: int | None = None,
) -> list[Tensor]:
    c.reject_training(dropout)
    b, key = c.b, key or value

    def split_heads(x: Node, role: str) -> Node:
        return c.add_bias(einsum(b, "...i,ihd->...hd", x, c.get_weight(f"{role}_dense/kernel")), f"{role}_dense/bias")

    q, k, v = (
        b.mul(split_heads(query, "query"), (key_dim or head_dim) ** -0.5),
        split_heads(key, "key"),
        split_heads(value, "value"),
    )
    k, v = (repeat_elements(b, x, int(q.shape[-2]) // int(x.shape[-2]), -2) for x in (k, v))  # type: ignore[arg-type]
    axes = range(1, query.rank - 1) if attention_axes is None else [a % query.rank for a in to_list(attention_axes)]
    target = string.ascii_lowercase[: q.rank]
    source = "".join(label.upper() if axis in axes else label for axis, label in enumerate(target))
    shared = "".join(label for label in target[:-1] if label in source)
    pairs = shared + "".join(target[axis] for axis in axes) + "".join(source[axis] for axis in axes)
    scores = einsum(b, f"{target},{source}->{pairs}", q, k)

    implicit_masks = c.masks if c.version >= (2, 10) else {}
    query_mask = query_mask or implicit_masks.get("query")
    if c.layer.kind == "MultiHeadAttention" and c.version >= (3, 8):
        # Keras uses only the query's implicit mask, and then clears the masks of the arguments.
        query_mask = implicit_masks.get("query")
        for argument in map(c.arguments.get, ("query", "value", "key")):
            if isinstance(argument, Tensor):
                argument.mask = None
    value_masks = [value_mask or implicit_masks.get("value"), key_mask or implicit_masks.get("key")]
    masks = [query_mask and b.expand_dims(query_mask, -1), *(mask and b.expand_dims(mask, -2) for mask in value_masks)]
    if use_causal_mask:
        masks.append(b.binary(ops.GREATER_EQUAL, _compute_relative_positions(b, query, value), 0))
    if sliding_window is not None:
        masks.append(
            b.binary(
                ops.LESS, b.emit(ops.ABS, b.cast(_compute_relative_positions(b, query, value), F32)), sliding_window
            )
        )
    mask = _combine_masks(b, [*masks, attention_mask])
    while mask is not None and mask.rank < scores.rank:
        mask = b.expand_dims(mask, -2 * len(axes) - 1)
    is_unfused = c.version >= (3, 10) and (bool(dropout) or return_attention_scores or q.rank != 4)
    probabilities = _compute_attention_weights(c, scores, mask, range(-len(axes), 0), zeroes_masked=is_unfused)

    attended = einsum(b, f"{pairs},{source}->{target}", probabilities, v)
    if use_gate:
        attended = b.mul(attended, b.emit(ops.LOGISTIC, split_heads(query, "gate")))
    kernel = c.get_weight("output_dense/kernel")
    output_labels = string.ascii_uppercase[: kernel.rank - 2]
    y = c.add_bias(einsum(b, f"...hd,hd{output_labels}->...{output_labels}", attended, kernel), "output_dense/bias")
    return [Tensor(y, implicit_masks.get("query")), *[Tensor(probabilities)] * return_attention_scores]


def _list_score_weights(config: Config) -> list[str]:
    return ["scale"] * bool(config.get("use_scale")) + ["concat_score_weight"] * (config.get("score_mode") == "concat")


@layer("Attention", "AdditiveAttention", weights=_list_score_weights, floats=True, truncates=True)
def attention(
    c: Call,
    inputs: list[Node],
    mask: list[Node | None] | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    *,
    use_scale: bool,
    score_mode: str = "dot",
    dropout: float = 0,
    causal: bool = False,
) -> list[Tensor]:
    c.reject_training(dropout)
    b, (query, value, *keys) = c.b, inputs
    key, scale = keys[0] if keys else value, c.get_optional_weight("scale") or 1
    query_mask, value_mask, *_ = mask or (None, None)
    if c.layer.kind == "Attention" and score_mode == "dot":
        scores = b.mul(einsum(b, "...qd,...kd->...qk", query, key), scale)
    else:
        sums = b.add(b.expand_dims(query, -2), b.expand_dims(key, -3))
        if c.layer.kind == "AdditiveAttention":
            scores = b.reduce(SUM, b.mul(b.emit(ops.TANH, sums), scale), [-1])
        elif score_mode == "concat":
            scores = b.mul(
                b.reduce(SUM, b.emit(ops.TANH, b.mul(sums, scale)), [-1]), c.get_weight("concat_score_weight")
            )
        else:
            raise DiagnosticError(f"the score mode {score_mode!r} is unknown")
    masks = [value_mask and b.expand_dims(value_mask, -2)]
    if use_causal_mask or causal:
        if query.rank != 3:
            raise DiagnosticError(f"a causal mask is not supported for {query.type}")
        masks.append(b.binary(ops.GREATER_EQUAL, _compute_relative_positions(b, query, value), 0))
    probabilities = _compute_attention_weights(
        c, scores, _combine_masks(b, masks), [-1], zeroes_masked=c.version >= (3, 15)
    )
    y = einsum(b, "...qk,...kd->...qd", probabilities, value)
    y = b.select(expand_mask(b, query_mask, y.rank), y, 0) if query_mask else y
    return [Tensor(y, query_mask), *[Tensor(probabilities)] * return_attention_scores]
