import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

import batchconv
from tests.oracle import floats, integers
from tests.readers.tensorflow.importers.case_tables import case, cases, check_static_and_dynamic, f32, i32, i64

raw = tf.raw_ops
X, ROWS = floats(3, 4, 2), floats(5, 2)
PAIRS, PAIRS_KNOWN = i64([[2, 1], [0, 3], [2, 1], [1, 0], [0, 0]]), [[None] * 3, [None, 2], [None] * 2]
SCATTERS = [getattr(tf, f"tensor_scatter_nd_{mode}") for mode in ("update", "add", "sub", "min", "max")]


@cases(
    gather_nd=case(
        lambda x, i: [tf.gather_nd(x, i), tf.gather_nd(x, i[0]), tf.gather_nd(x, i[:, :0])],
        X,
        PAIRS,
        shapes=PAIRS_KNOWN[:2],
    ),
    scatter_nd=case(lambda i, u: tf.scatter_nd(i, u, i64([3, 4, 2])), PAIRS, ROWS, shapes=PAIRS_KNOWN[1:]),
    scatters=case(lambda *operands: [f(*operands) for f in SCATTERS], X, PAIRS, ROWS, shapes=PAIRS_KNOWN),
    scatters_over_infinity=case(
        lambda x, u: [f(x, [[2], [0]], u) for f in SCATTERS[::3]], f32([-np.inf, np.inf, np.inf, -np.inf]), f32([1, 2])
    ),
    scatters_at_one_index=case(lambda x, u: [f(x, [[2, 1]], u) for f in SCATTERS], X, floats(1, 2)),
    scatters_of_empty_updates=case(
        lambda x, i, u: [f(x, i, u) for f in SCATTERS], X, PAIRS[:0], ROWS[:0], shapes=PAIRS_KNOWN
    ),
    in_place=case(lambda x, v: raw.InplaceUpdate(x=x + 1, i=[3, 1], v=v), ROWS, floats(2, 2)),
    update_slice=case(gen_xla_ops.xla_dynamic_update_slice, X, floats(2, 2, 1), i32([2, 1, -1]), form="compiled"),
    invert_permutation=case(tf.math.invert_permutation, i32([2, 0, 3, 1])),
    where=case(lambda x: [tf.where(x > 0), tf.where(tf.nn.relu(x)), tf.where(x > 9)], X),
    unique=case(lambda x: [*tf.unique(x), *tf.unique_with_counts(x, tf.int64)], i32([4, 2, 4, 9, 2, 4])),
    list_diff=case(
        lambda x, y: list(raw.ListDiff(x=x, y=y)),
        i32([1, 2, 3, 4, 2]),
        i32([3, 1]),
        also=[(i32([1, 2, 3, 4, 2]), i32([7, 8]))],
    ),
    partition=case(lambda x, p: tf.dynamic_partition(x, p, 4), X, integers(3, 4, high=3)),
    stitch=case(
        lambda x, y, i: tf.dynamic_stitch([i, [[1, 5], [0, 6]]], [x, y]), ROWS, floats(2, 2, 2), i32([4, 2, 0, 3, 1])
    ),
    bucketize=case(lambda x: raw.Bucketize(input=x, boundaries=[-1, 0, 0, 1.5]), f32([[-2, -1, 0], [1, 1.5, 2]])),
    search=case(
        lambda s, v: [tf.searchsorted(s, v), tf.searchsorted(s, v, "right", tf.int64)],
        f32([[1, 2, 2, 5]]),
        f32([[0, 2, 5, 6]]),
    ),
    long_search=case(
        lambda s, v: [tf.searchsorted(s, v), tf.searchsorted(s, v, "right")],
        np.sort(integers(2, 100, high=50)),
        integers(2, 40, low=-3, high=53),
    ),
)
def test_coordinates(check, function, arrays, options):
    if options.get("form") == "compiled":  # only XLA has a kernel
        check_static_and_dynamic(
            check, tf.function(function, jit_compile=True, autograph=False), arrays, {"form": "saved_model"}
        )
    else:
        check_static_and_dynamic(check, function, arrays, options)


def test_rejects_ignore_bad_indices_policy(check):
    with pytest.raises(batchconv.ConversionError, match="IGNORE"):
        check(lambda x: raw.GatherNd(params=x, indices=[[1]], bad_indices_policy="IGNORE"), X)


def apply_with_all_flags(function):
    return lambda x: [
        function(x, axis, exclusive=e, reverse=r) for axis in (0, -2) for e in (False, True) for r in (False, True)
    ]


@cases(
    reverse=case(lambda x: [tf.reverse(x, axes) for axes in ([0, -1], [1, 2], [])], X),
    reverse_by_input=case(tf.reverse, X, i32([-1, 0])),
    reverse_by_flags=case(lambda x, flags: raw.Reverse(tensor=x, dims=flags), X, np.array([True, False, True])),
    reverse_sequence=case(lambda x, n: tf.reverse_sequence(x, n, seq_axis=0, batch_axis=1), X, i64([3, 0, 2, 1])),
    roll=case(lambda x: [tf.roll(x, [1, -6, 4], [0, 1, -3]), tf.roll(x, 2, 2)], X),
    roll_by_input=case(tf.roll, X, i64([1, -7, 4]), i32([0, 1, -3])),
    cumsum=case(apply_with_all_flags(tf.cumsum), X),
    cumprod=case(apply_with_all_flags(tf.math.cumprod), floats(5, 1, 2) * f32([1, 0])),
    logsumexp=case(
        lambda x: [tf.maximum(y, -1e3) for y in apply_with_all_flags(tf.math.cumulative_logsumexp)(x)],
        X * 50,
        shapes=[[3, 4, None]],
    ),
)
def test_sequences(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)


def apply_named_ops(module, pattern, kinds):
    return lambda *operands: [getattr(module, pattern.format(kind))(*operands) for kind in kinds.split()]


SEGMENT_IDS = i32([1, 1, 3, 3, 4])


@cases(
    sorted=case(apply_named_ops(tf.math, "segment_{}", "sum mean prod max min"), ROWS, SEGMENT_IDS),
    sorted_integers=case(
        apply_named_ops(tf.math, "segment_{}", "sum mean prod max min"),
        integers(5, 2, low=-9),
        SEGMENT_IDS.astype(np.int64),
    ),
    unsorted=case(
        apply_named_ops(tf.math, "unsorted_segment_{}", "sum mean prod max min"),
        X,
        integers(3, 4, low=-1, high=4),
        i32(6),
    ),
    sparse=case(apply_named_ops(tf.sparse, "segment_{}", "sum mean sqrt_n"), X, i32([2, 0, 0, 1, 2]), SEGMENT_IDS),
    sparse_counted=case(
        lambda x, i: tf.sparse.segment_mean(x, i, SEGMENT_IDS, num_segments=7), X, i32([2, 0, 0, 1, 2])
    ),
    bincount=case(lambda x, w: [tf.math.bincount(x), tf.math.bincount(x, w, maxlength=4)], SEGMENT_IDS, ROWS[:, 0]),
    bincount_rows=case(
        lambda x: [raw.DenseBincount(input=x, size=4, weights=i64([]), binary_output=flag) for flag in (False, True)],
        integers(3, 8, high=6),
    ),
    histogram=case(lambda x: tf.histogram_fixed_width(x, [-1.0, 1.5], 5), X),
)
def test_segments(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)


@pytest.mark.parametrize("reduce", [tf.math.unsorted_segment_max, tf.math.unsorted_segment_min])
def test_empty_float64_segments(check, reduce):
    def run_model(x):
        result = reduce(x, SEGMENT_IDS, 6)
        return result, result[3:5], tf.transpose(result)[1:], result * np.float64([[0], [1], [0], [1], [1], [0]])

    check(run_model, ROWS.astype(np.float64), allow_float64_narrowing=True)


ENTRIES, VALUES = i64([[0, 1], [0, 3], [3, 0], [3, 2]]), f32([1, 2, 3, 4])
SPARSE = {"shapes": [[None, 2], [None]]}


def make_sparse_tensor(indices, values):
    return tf.SparseTensor(indices, values, [5, 4])


def lookup_embeddings(indices, ids):
    return tf.nn.safe_embedding_lookup_sparse(tf.constant(ROWS), make_sparse_tensor(indices, ids))


@cases(
    to_dense=case(lambda i, v: tf.sparse.to_dense(make_sparse_tensor(i, v), -1.0), ENTRIES, VALUES, **SPARSE),
    to_dense_bool=case(lambda i, v: tf.sparse.to_dense(make_sparse_tensor(i, v)), ENTRIES, VALUES > 1, **SPARSE),
    to_dense_rank_5=case(
        lambda i: raw.SparseToDense(sparse_indices=i, output_shape=[2] * 5, sparse_values=3, default_value=1),
        i32([[0, 1, 1, 0, 1]]),
        shapes=[[1, 5]],
    ),
    matmul=case(
        lambda i, v: [
            tf.sparse.sparse_dense_matmul(make_sparse_tensor(i, v), y, flag, flag)
            for y, flag in ((X[0], False), (ROWS.T, True))
        ],
        ENTRIES,
        VALUES,
        **SPARSE,
    ),
    reshape=case(
        lambda i, v: list(raw.SparseReshape(input_indices=i, input_shape=[5, 4], new_shape=[2, -1, 5])),
        ENTRIES,
        VALUES,
        **SPARSE,
    ),
    fill_rows=case(
        lambda i, v: list(raw.SparseFillEmptyRows(indices=i, values=v, dense_shape=[5, 4], default_value=9.0))[:3],
        ENTRIES[::-1],
        VALUES,
        **SPARSE,
    ),
    embedding=case(lookup_embeddings, ENTRIES, i64([4, 0, -1, 2]), **SPARSE),
    ragged=case(
        lambda x, s: [
            tf.RaggedTensor.from_row_splits(x, s, validate=False).to_tensor(-1.0, shape=shape)
            for shape in (None, [4, 2, 2])
        ],
        ROWS,
        i64([0, 3, 3, 5]),
        shapes=[[None, 2], [None]],
    ),
    ragged_range=case(
        lambda start, stop: list(raw.RaggedRange(starts=start, limits=stop, deltas=2)),
        i32([0, 5, 2, 1]),
        i32([5, 5, -1, 3]),
    ),
    ragged_gather=case(
        lambda x, i: list(
            raw.RaggedGather(
                params_nested_splits=[i64([0, 2, 2, 3]), i64([0, 1, 4, 5])],
                params_dense_values=x,
                indices=i,
                OUTPUT_RAGGED_RANK=3,
            )
        ),
        ROWS,
        i32([[2, 0], [1, 0]]),
    ),
    ragged_twice=case(
        lambda x, i, j: tf.RaggedTensor.from_nested_value_rowids(x, [i, j], [3, 5], validate=False).to_tensor(),
        ROWS[:, 0],
        i64([0, 0, 0, 2, 2]),
        SEGMENT_IDS.astype(np.int64),
    ),
)
def test_sparse(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)
