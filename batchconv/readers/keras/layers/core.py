"""Dense layers, embeddings, activations, and layers that are the identity at inference."""

from typing import Any

from batchconv.decompositions import special_functions
from batchconv.decompositions.einsum import einsum
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import BOOL, F32, F64, I32, INDEX_TYPES
from batchconv.ops import elementwise as ops
from batchconv.ops.reduce import REDUCE_ANY
from batchconv.readers.keras import activations
from batchconv.readers.keras.activations import apply_activation
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.formulas import multiply_by_matrix
from batchconv.readers.keras.registry import (
    PolicyCast,
    Tensor,
    append_optional_bias,
    expand_ranks,
    flatten_structure,
    get_policy_dtype,
    layer,
    to_list,
)

MASKED_SCORE = -1e9  # the score of a masked position


@layer("Dense", weights=append_optional_bias("kernel"), ignores="use_bias", keeps_mask=True, floats=True)
def dense(c: Call, x: Node, *, units: int, activation: Any = None) -> Node:
    if (kernel := c.get_weight("kernel")).shape[1:] != (units,):
        raise DiagnosticError(f"kernel.shape[1:] must equal [units] ([{units}]); got kernel {kernel.type}")
    return apply_activation(c, c.add_bias(multiply_by_matrix(c.b, x, kernel)), activation)


@layer(
    "EinsumDense",
    weights=lambda config: ["kernel", "bias"] if config.get("bias_axes") else ["kernel"],
    ignores="output_shape",
    floats=True,
)
def einsum_dense(c: Call, x: Node, *, equation: str, activation: Any = None, bias_axes: str | None = None) -> Node:
    return apply_activation(c, c.add_bias(einsum(c.b, equation, x, c.get_weight("kernel"))), activation)


@layer("Embedding", weights=lambda config: ["embeddings"], ignores="output_dim use_one_hot_matmul")
def embedding(c: Call, x: Node, *, mask_zero: bool = False) -> Tensor:
    is_float64 = get_policy_dtype(c.layer.config.get("dtype")) == F64
    table = c.b.const(c.layer.weights["embeddings"], F64) if is_float64 else c.get_weight("embeddings")
    rows = c.b.gather(table, x if x.dtype in INDEX_TYPES else c.b.cast(x, I32))
    return Tensor(rows, c.b.binary(ops.NOT_EQUAL, x, 0) if mask_zero else None)


@layer("Masking")
def masking(c: Call, x: Node, *, mask_value: float = 0) -> Tensor:
    differs = c.b.binary(ops.NOT_EQUAL, c.b.cast(x, F32), mask_value)
    mask = c.b.reduce(REDUCE_ANY, differs, [x.rank - 1])
    return Tensor(c.b.select(c.b.expand_dims(mask, -1), x, 0), mask)


@layer("Identity")
def identity(c: Call, inputs: Any) -> list[Tensor]:
    return [
        Tensor(x, mask if c.keras3 else None)
        for x, mask in zip(flatten_structure(inputs), flatten_structure(c.masks["inputs"]))
    ]


@layer("ActivityRegularization", ignores="l1 l2", keeps_mask=True)
def activity_regularization(c: Call, x: Node) -> Node:
    return x


@layer(
    "Dropout",
    "AlphaDropout",
    "GaussianDropout",
    "GaussianNoise",
    *expand_ranks("SpatialDropout{}"),
    ignores="noise_shape data_format",
    keeps_mask=True,
)
def dropout(c: Call, x: Node, *, rate: float = 0, stddev: float = 0) -> Node:
    c.reject_training(rate or stddev)
    return x


@layer("Activation", keeps_mask=True)
def activation_layer(c: Call, x: Node, *, activation: Any) -> Node:
    return apply_activation(c, x, activation)


@layer("ReLU", keeps_mask=True)
def relu(c: Call, x: Node, *, negative_slope: Any = 0, max_value: Any = None, threshold: Any = 0) -> Node:
    slope, upper_bound, lower_bound = (_parse_float(value) for value in (negative_slope, max_value, threshold))
    return activations.relu(c.b, x, slope or 0, upper_bound, lower_bound or 0)


def _parse_float(value: Any) -> float | None:
    """Parse `value`, which some Keras versions write as a dictionary if it is a NumPy scalar."""
    value = value["value"] if isinstance(value, dict) else value
    return None if value is None else float(value)


@layer("LeakyReLU", keeps_mask=True, floats=True)
def leaky_relu(c: Call, x: Node, *, alpha: float = 0.3, negative_slope: float | None = None) -> Node:
    return c.b.emit(ops.LeakyRelu(alpha if negative_slope is None else negative_slope), x)


@layer("ThresholdedReLU", keeps_mask=True, floats=True)
def thresholded_relu(c: Call, x: Node, *, theta: float) -> Node:
    return activations.apply_threshold(c.b, x, theta, 0)


@layer("ELU", keeps_mask=True, floats=True)
def elu(c: Call, x: Node, *, alpha: float = 1) -> Node:
    return special_functions.elu(c.b, x, alpha)


@layer("PReLU", weights=lambda config: ["alpha"], ignores="shared_axes", keeps_mask=True, floats=True)
def prelu(c: Call, x: Node) -> Node:
    return c.b.emit(ops.PRELU, x, c.get_weight("alpha"))


@layer("Softmax", keeps_mask=True, floats=True)
def softmax(c: Call, x: Node, mask: Node | None = None, *, axis: Any = -1, robust_masking: bool = False) -> Node:
    b = c.b
    if mask is None:
        return activations.softmax(b, x, to_list(axis))
    if not c.keras3 and not robust_masking:
        return activations.softmax(b, b.add(x, b.mul(b.sub(1, b.cast(mask, F32)), MASKED_SCORE)), axis)
    mask = mask if mask.dtype == BOOL else b.binary(ops.GREATER, b.cast(mask, F32), 0.5)
    probabilities = activations.softmax(b, b.select(mask, x, MASKED_SCORE), axis)
    return b.select(mask, probabilities, 0) if c.version >= (3, 10) else probabilities


@layer("TimeDistributed", ignores="layer")
def time_distributed(c: Call, x: Node, mask: Node | None = None) -> list[Tensor]:
    """Apply the wrapped layer with the time axis merged into the batch axis."""
    b, (batch, steps, *_) = c.b, c.b.get_dims(x)

    def fold_time_axis(x: Node) -> Node:
        return b.reshape(x, [b.multiply_sizes([batch, steps]), *b.get_dims(x)[2:]])

    def restore_time_axis(y: Node) -> Node:
        return b.reshape(y, [batch, steps, *b.get_dims(y)[1:]])

    inner_mask = fold_time_axis(mask) if mask is not None and mask.rank > 2 else None
    results = c.apply(c.layer.get_sublayer("layer"), Tensor(fold_time_axis(x), inner_mask))
    if c.keras3:
        return [Tensor(restore_time_axis(y.node), c.propagate_mask(mask)) for y in results]
    outer_mask = mask if mask is None or mask.rank == 2 else b.reduce(REDUCE_ANY, mask, range(2, mask.rank))
    return [
        Tensor(restore_time_axis(y.node), outer_mask if y.mask is None else restore_time_axis(y.mask)) for y in results
    ]


@layer("SpectralNormalization", weights=lambda config: ["vector_u"], ignores="layer power_iterations")
def spectral_normalization(c: Call, x: Node) -> Node:
    """Apply the wrapped layer unchanged: its stored kernel was normalized during training."""
    c.reject_training()
    return c.apply(c.layer.get_sublayer("layer"), Tensor(x))[0].node


@layer("Pipeline", ignores="layers", policy_cast=PolicyCast.NONE)
def pipeline(c: Call, x: Node) -> Tensor:
    result = Tensor(x, c.masks["x"])
    for inner in c.layer.children:
        (result,) = c.apply(inner, result)
    return result
