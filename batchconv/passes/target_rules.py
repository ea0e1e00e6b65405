"""The lowerings for targets that lack some of LiteRT's kernels. A conversion for the CPU does not import them."""

from batchconv.builder import Pass
from batchconv.passes.legalize import conversions, int32_emulation, missing_ops, signal_processing
from batchconv.passes.rewriter import RuleSet

LOWER_MISSING_OPS = RuleSet(
    Pass.LOWER,
    (
        conversions.fold_float16_weights,
        missing_ops.decompose_reduce_any,
        missing_ops.reduce_pairwise,
        missing_ops.decompose_one_hot,
        missing_ops.decompose_tile,
        missing_ops.broadcast_each_axis,
        missing_ops.split_wide_concatenation,
        missing_ops.split_by_slicing,
        missing_ops.slice_at_runtime_index,
        missing_ops.decompose_relu_n1_to_1,
        missing_ops.decompose_constant_power,
        missing_ops.decompose_local_response_normalization,
        missing_ops.decompose_conv_3d,
        missing_ops.decompose_bucketize,
        int32_emulation.negate_by_subtraction,
        int32_emulation.select_by_multiplication,
        int32_emulation.floor_truncated_division,
        int32_emulation.find_extremum_in_float32,
        int32_emulation.gather_by_slicing,
        int32_emulation.move_int32_as_float32,
    ),
)

# These follow the quantizer, which reads FAKE_QUANT, and must leave the wide range of a spectrum in float32.
LOWER_AFTER_QUANTIZATION = RuleSet(
    Pass.LOWER,
    (
        conversions.decompose_fake_quant,
        conversions.cast_uint8_by_dequantizing,
        conversions.cast_to_uint8_by_quantizing,
        conversions.dequantize_weights,
        missing_ops.decompose_atan2,
        signal_processing.decompose_spectrogram,
        signal_processing.decompose_mfcc,
        signal_processing.decompose_rfft,
        signal_processing.decompose_complex_abs,
    ),
)
