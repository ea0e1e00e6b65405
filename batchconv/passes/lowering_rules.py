"""The rules of `legalize` and `workarounds` in priority order. They share one list because they match the same ops."""

from collections.abc import Collection

from batchconv.builder import Pass
from batchconv.passes.legalize import (
    complex_numbers,
    dtypes,
    empty_tensors,
    error_function,
    integers,
    missing_kernels,
    ranks,
    strings,
)
from batchconv.passes.rewriter import Rule, RuleSet
from batchconv.passes.workarounds import (
    builtin_control_flow,
    builtin_guarded_branches,
    builtin_unpack,
    gpu_workarounds,
    xnnpack_empty_batches,
    xnnpack_empty_contractions,
    xnnpack_performance,
    xnnpack_ranks,
    xnnpack_trigonometry,
    xnnpack_window_checks,
    xnnpack_workarounds,
)
from batchconv.targets.target import WorkaroundGroup

_REQUIRED = None  # a legalization rule, which every target uses
_XNNPACK = WorkaroundGroup.XNNPACK
_BUILTIN_KERNELS = WorkaroundGroup.BUILTIN_KERNELS
_GPU_ACCELERATOR = WorkaroundGroup.GPU_ACCELERATOR

LOWERING_RULES: tuple[tuple[WorkaroundGroup | None, Rule], ...] = (
    (_REQUIRED, complex_numbers.read_shape_from_real_part),
    (_REQUIRED, complex_numbers.split_complex),
    (_REQUIRED, complex_numbers.lower_complex_comparison_or_cast),
    (_REQUIRED, ranks.merge_elementwise_axes),
    (_REQUIRED, ranks.transpose_in_steps),
    (_REQUIRED, ranks.pad_each_axis),
    (_XNNPACK, xnnpack_ranks.concatenate_in_three_axes),
    (_XNNPACK, xnnpack_ranks.lower_high_rank_split),
    (_XNNPACK, xnnpack_ranks.reduce_each_axis),
    (_XNNPACK, xnnpack_ranks.merge_rows),
    (_REQUIRED, ranks.merge_batch_axes),
    (_XNNPACK, xnnpack_empty_contractions.fold_empty_matmul),
    (_XNNPACK, xnnpack_empty_contractions.fold_empty_layer),
    (_XNNPACK, xnnpack_empty_contractions.pad_dynamic_contraction),
    (_BUILTIN_KERNELS, builtin_control_flow.copy_permuted_loop_variables),
    (_BUILTIN_KERNELS, builtin_control_flow.mark_loop_shapes_dynamic),
    (_BUILTIN_KERNELS, builtin_control_flow.copy_duplicate_branch_results),
    (_BUILTIN_KERNELS, builtin_control_flow.copy_prepared_results),
    (_XNNPACK, xnnpack_window_checks.check_nested_windows),
    (_REQUIRED, dtypes.compute_in_float32),
    (_REQUIRED, dtypes.restore_float64_limits),
    (_REQUIRED, dtypes.promote_integer_dtype),
    (_REQUIRED, dtypes.cast_uint64),
    (_REQUIRED, empty_tensors.fold_empty_tensors),
    (_XNNPACK, xnnpack_workarounds.rewrite_zero_end_slice),
    (_BUILTIN_KERNELS, builtin_unpack.slice_coordinates),
    (_XNNPACK, xnnpack_empty_batches.pad_dynamic_batch),
    (_REQUIRED, error_function.approximate_erf),
    (_REQUIRED, error_function.approximate_erfc),
    (_GPU_ACCELERATOR, gpu_workarounds.replace_steep_leaky_relu),
    (_GPU_ACCELERATOR, gpu_workarounds.pad_rank_3_in_rank_4),
    (_GPU_ACCELERATOR, gpu_workarounds.compute_softmax_in_rank_2),
    (_GPU_ACCELERATOR, gpu_workarounds.multiply_runtime_weights),
    (_GPU_ACCELERATOR, gpu_workarounds.leave_incorrect_kernel_to_cpu),
    (_GPU_ACCELERATOR, gpu_workarounds.update_slice_in_rank_4),
    (_GPU_ACCELERATOR, gpu_workarounds.carry_sequences_in_rank_4),
    (_BUILTIN_KERNELS, builtin_guarded_branches.defer_guarded_branches),
    (_REQUIRED, integers.decompose_integer_unary),
    (_REQUIRED, integers.decompose_int64_squared_difference),
    (_REQUIRED, integers.divide_int64),
    (_REQUIRED, integers.decompose_integer_power),
    (_REQUIRED, integers.decompose_int64_xor),
    (_REQUIRED, integers.shift_int64_by_division),
    (_REQUIRED, integers.decompose_int64_arg_extremum),
    (_REQUIRED, integers.lower_int64_split),
    (_REQUIRED, integers.reduce_int64_segments),
    (_REQUIRED, integers.multiply_integer_matrices),
    (_XNNPACK, xnnpack_workarounds.decompose_rsqrt),
    (_XNNPACK, xnnpack_workarounds.clamp_masked_logits),
    (_XNNPACK, xnnpack_performance.square_known_difference),
    (_REQUIRED, missing_kernels.decompose_gelu),
    (_REQUIRED, missing_kernels.decompose_relu_0_to_1),
    (_REQUIRED, missing_kernels.decompose_sign),
    (_REQUIRED, missing_kernels.decompose_abs),
    (_REQUIRED, missing_kernels.decompose_reduce_all),
    (_REQUIRED, missing_kernels.compute_range_in_int32),
    (_REQUIRED, missing_kernels.broadcast_by_tiling),
    (_REQUIRED, missing_kernels.slice_each_axis),
    (_REQUIRED, missing_kernels.decompose_grouped_convolution),
    (_REQUIRED, missing_kernels.unfuse_activation),
    (_XNNPACK, xnnpack_performance.upsample_without_shape),
    (_REQUIRED, strings.lower_string_movement),
    (_XNNPACK, xnnpack_trigonometry.use_builtin_trigonometry),
)


def select_lowering_rules(workarounds: Collection[WorkaroundGroup]) -> RuleSet:
    """Return the legalization rules and the rules of the groups in `workarounds`."""
    return RuleSet(Pass.LOWER, tuple(rule for group, rule in LOWERING_RULES if group is None or group in workarounds))
