"""IntegerLookup, as a binary search in the sorted vocabulary."""

from typing import Any

import numpy as np

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import F32, I32, I64
from batchconv.ops import elementwise as ops
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.layers.preprocessing import encode_categories
from batchconv.readers.keras.registry import PolicyCast, layer


def _lookup_values(b: Builder, keys: list[int], values: list[int], x: Node, default: Node) -> Node:
    from batchconv.readers.keras.operations.node_defs import emit_tf_op

    order = np.argsort(keys)
    sorted_keys, sorted_values = (b.const(np.asarray(column, I64)[order]) for column in (keys, values))
    lower_bounds = emit_tf_op(b, "LowerBound", b.expand_dims(sorted_keys, 0), b.reshape(x, [1, -1]), out_type=I32)
    indices = b.reshape(b.minimum(lower_bounds, len(keys) - 1), b.get_dims(x))
    return b.select(b.emit(ops.EQUAL, b.gather(sorted_keys, indices), x), b.gather(sorted_values, indices), default)


@layer("IntegerLookup", ignores="vocabulary_dtype vocabulary_size has_input_vocabulary", policy_cast=PolicyCast.NONE)
def integer_lookup(
    c: Call,
    x: Node,
    *,
    num_oov_indices: int,
    oov_token: int,
    mask_token: int | None,
    output_mode: str,
    invert: bool,
    vocabulary: Any = None,
    max_tokens: int | None = None,
    pad_to_max_tokens: bool = False,
    oov_method: str = "floormod",
) -> Node:
    """With `num_oov_indices=0`, an unknown token gives -1 or an all-zero encoding, where Keras raises an error."""
    b, x = c.b, c.b.cast(x, I64)
    stored = c.layer.vocabulary.split() if vocabulary is None else vocabulary
    if isinstance(stored, str) or not len(stored):
        raise DiagnosticError("the file does not contain the layer's vocabulary", "Save the model as a .keras file.")
    if oov_method != "floormod" and num_oov_indices > 1:
        raise DiagnosticError(f"oov_method={oov_method!r} requires hashing, for which LiteRT has no kernel")
    masks = [mask_token] if mask_token is not None and output_mode == "int" else []
    tokens, special = [int(token) for token in stored], masks + [oov_token] * num_oov_indices
    tokens = tokens[len(special) :] if tokens[: len(special)] == special else tokens
    indices = list(range(len(special), len(special) + len(tokens)))
    depth = max_tokens if pad_to_max_tokens and max_tokens else len(special) + len(tokens)
    if mask_token is not None:
        tokens, indices = [*tokens, mask_token], [*indices, 0 if masks else -1]
    if invert:
        return _lookup_values(b, indices, tokens, x, b.const(oov_token, I64))
    oov_index = b.const(len(masks) if num_oov_indices else -1, I64)
    if num_oov_indices > 1:
        oov_index = b.add(b.binary(ops.FLOOR_MOD, x, num_oov_indices), oov_index)
    token_indices = _lookup_values(b, tokens, indices, x, oov_index)
    return (
        token_indices
        if output_mode == "int"
        else b.cast(encode_categories(c, token_indices, output_mode, depth), I64 if c.keras3 else F32)
    )
