import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats, integers
from tests.readers.tensorflow.importers.case_tables import case, cases, check_static_and_dynamic, i32, i64

raw = tf.raw_ops
WIDE, TALL = floats(2, 3, 5), floats(5, 4)
LENGTHS = {"a": 2, "b": 3, "c": 4, "d": 5, "e": 2, "f": 3}
ALIGNMENTS = ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT")


def make_operands(equation):
    terms = equation.split("->")[0].split(",")
    return [floats(*(LENGTHS[label] for label in term), seed=seed) for seed, term in enumerate(terms)]


EQUATIONS = """
ab,bc->ac ab,cb->ca ba,bc->ac abc,cde->abde abcd,cde->abe abcd,aecd->acbe abcd,abed->abce a,a-> a,b->ba
abc,c->ab abc,ab->a abb,bc->ac abab->ba aaa-> abc->cb ab,->ba abc,dc->a
"""


@pytest.mark.parametrize("equation", EQUATIONS.split())
def test_einsum(check, equation):
    check_static_and_dynamic(check, lambda *xs: raw.Einsum(inputs=xs, equation=equation), make_operands(equation), {})


@pytest.mark.parametrize("equation", ["...ab,...bc->...ac", "...ab,...bc->a...c", "...ab,...bc->...b"])
def test_einsum_broadcasts_under_an_ellipsis(check, equation):
    check_static_and_dynamic(
        check, lambda x, y: raw.Einsum(inputs=[x, y], equation=equation), [floats(2, 1, 3, 4), floats(5, 4, 2)], {}
    )


@pytest.mark.parametrize("equation", ["abc,cd->abd", "abc,cde->abde", "abcd,cde->abe", "abc,dc->abd"])
@pytest.mark.parametrize("weights_first", [False, True])
def test_einsum_with_weights_is_a_dense_layer(check, equation, weights_first):
    x, weights = make_operands(equation)
    order = slice(None, None, -1 if weights_first else 1)
    terms, result = equation.split("->")
    equation = ",".join(terms.split(",")[order]) + "->" + result
    converted = check(
        lambda x: raw.Einsum(inputs=[x, weights][order], equation=equation), x, shapes=[[None, *x.shape[1:]]]
    )
    assert set(converted.operators) - {"RESHAPE"} == {"FULLY_CONNECTED"}


def round_trips(x):
    results = []
    for k in (0, 1, -2, (-1, 2), (1, 2), (-2, -1)):
        for align in ALIGNMENTS if k == (-1, 2) else ALIGNMENTS[2:3]:
            packed = tf.linalg.diag_part(x, k=k, padding_value=9.0, align=align)
            results += [packed, tf.linalg.set_diag(x, -packed, k=k, align=align)]
            results += [tf.linalg.diag(packed, k=k, padding_value=7.0, align=align)]
    return results


@cases(
    wide=case(round_trips, WIDE, shapes=[[2, 3, 5]]),
    tall=case(round_trips, TALL, shapes=[[5, 4]]),
    dynamic_dims=case(lambda x: tf.linalg.diag(tf.linalg.diag_part(x, k=(-1, 2)), k=(-1, 2)), WIDE),
    explicit_dims=case(
        lambda x: [
            tf.linalg.diag(x, k=1, num_rows=rows, num_cols=columns) for rows, columns in ((4, 9), (-1, 7), (6, -1))
        ],
        TALL,
        shapes=[[None, 4]],
    ),
    first_versions=case(
        lambda x: [
            raw.MatrixDiag(diagonal=x),
            raw.MatrixDiagPart(input=x),
            raw.MatrixSetDiag(input=x, diagonal=x[:, 0, :3]),
        ],
        WIDE,
    ),
    whole_tensor=case(lambda x: [raw.Diag(diagonal=x), raw.DiagPart(input=raw.Diag(diagonal=x))], TALL),
    eye=case(lambda n: tf.eye(n, 4), i32(3)),
    band=case(lambda x: [tf.linalg.band_part(x, *counts) for counts in ((0, -1), (-1, 1), (1, 2), (-1, -1))], WIDE),
    band_by_input=case(tf.linalg.band_part, WIDE, i64(-1), i64(1), also=[(WIDE, i64(0), i64(-1))]),
    cross=case(tf.linalg.cross, floats(2, 4, 3), floats(2, 4, 3, seed=1)),
    integer_product=case(
        lambda x, y: tf.matmul(x, y, True, True), integers(2, 4, 3, high=30000), integers(5, 4, high=9000)
    ),
    widening_product=case(
        lambda x, y: tf.matmul(x, y, output_type=tf.int32),
        *(integers(2, 3, 3, low=-128, high=127, seed=s, dtype=np.int8) for s in (0, 1)),
    ),
)
def test_matrices(check, function, arrays, options):
    check_static_and_dynamic(check, function, arrays, options)


SQUARES = floats(3, 4, 4) * (1 - np.eye(4, dtype=np.float32))  # the zero diagonal requires pivoting
DOMINANT = SQUARES + 7 * np.eye(4, dtype=np.float32)


@cases(
    inverse=case(lambda x: [tf.linalg.inv(x), tf.linalg.inv(x[0], adjoint=True)], SQUARES),
    solve=case(lambda x: tf.linalg.solve(x, x[..., :2] + 1), SQUARES),
    determinant=case(lambda x: [tf.linalg.det(x), *tf.linalg.slogdet(x), tf.linalg.det(x * [0, 1, 1, 1])], SQUARES),
    triangular=case(
        lambda x: [
            tf.linalg.triangular_solve(x, TALL.T, *flags) for flags in itertools.product([False, True], repeat=2)
        ],
        DOMINANT,
    ),
    cholesky=case(tf.linalg.cholesky, DOMINANT),
)
def test_solvers(check, function, arrays, options):
    check(function, *arrays, shapes=[[None, 4, 4]], tolerance=1e-4)


def test_approximate_top_k_is_exact(check):
    def compute_top_k(x):
        return [*tf.math.approx_min_k(x, 2, reduction_dimension=0), *tf.math.approx_max_k(x, 3)]

    check(tf.function(compute_top_k, jit_compile=True, autograph=False), TALL, form="saved_model")
