"""The canonicalization rules in priority order. They run in every sweep, so none may make a legal graph illegal."""

from batchconv.builder import Pass
from batchconv.passes.canonicalize import (
    arithmetic,
    casts,
    clamps,
    complex_numbers,
    dropout,
    matmul,
    qat_parameters,
    shapes,
)
from batchconv.passes.rewriter import RuleSet

CANONICALIZE = RuleSet(
    Pass.SIMPLIFY,
    (
        clamps.clamp_as_activation,
        matmul.convert_matmul_to_fully_connected,
        arithmetic.remove_neutral_operand,
        arithmetic.specialize_power,
        arithmetic.cancel_negations,
        casts.remove_trivial_cast,
        complex_numbers.forward_complex_part,
        dropout.fold_constant_dropout_mask,
        shapes.remove_trivial_reshape,
        shapes.merge_reshapes,
        shapes.make_shape_constant,
        shapes.canonicalize_to_reshape,
        shapes.convert_trivial_pack_to_reshape,
        shapes.merge_transposes,
        shapes.remove_trivial_transpose,
        shapes.remove_same_size_copy,
        shapes.remove_trivial_slice,
        shapes.pad_with_zeros,
        shapes.drop_empty_concat_operands,
        shapes.remove_trivial_split,
        qat_parameters.copy_min_max_and_quantization_related_fields,
        qat_parameters.convert_qat_matmul_to_fully_connected,
    ),
)
