"""The rules of `target="gpu"` in priority order."""

from batchconv.builder import Pass
from batchconv.passes.gpu import arithmetic, indexing, ranks
from batchconv.passes.rewriter import RuleSet

LOWER_FOR_GPU = RuleSet(
    Pass.LOWER,
    (
        ranks.merge_broadcast_axes,
        ranks.transpose_in_rank_4,
        ranks.concatenate_in_rank_3,
        ranks.split_in_rank_3,
        ranks.reduce_in_rank_3,
        ranks.compute_on_rows,
        ranks.pad_in_rank_4,
        ranks.tile_in_rank_3,
        indexing.normalize_slice,
        indexing.flatten_gather_indices,
        indexing.gather_symmetric_padding,
        indexing.tile_broadcast,
        indexing.expand_runtime_scalars,
        arithmetic.normalize_arg_max,
        arithmetic.pad_top_k_input,
        arithmetic.normalize_cumsum,
        arithmetic.normalize_matmul,
        arithmetic.decompose_log_softmax,
        arithmetic.unfuse_softmax_beta,
    ),
)

# This runs last and alone, because most reshapes to rank 0 merge with the next reshape.
REMOVE_SCALAR_RESHAPES = RuleSet(Pass.LOWER, (indexing.reduce_to_scalar,))
