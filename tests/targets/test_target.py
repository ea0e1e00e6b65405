"""Legality, versions and limits, with and without the restriction to a release."""

import pytest

from batchconv.builder import Builder, Context
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import TensorType
from batchconv.ir.types import F32, I32, I64
from batchconv.ops.custom import ForeignOp
from batchconv.ops.elementwise import ABS, MUL, Gelu
from batchconv.options import Options
from batchconv.targets import LITERT, resolve_target
from batchconv.targets.target import ScaleLimit


def create_node(op, dtype, *shapes):
    b = Builder(Context())
    return b.create_node(op, [b.input(TensorType(dtype, shape)) for shape in shapes], TensorType(dtype, shapes[0]))


def get_release_target(release):
    return resolve_target(Options(target_runtime=release))


def test_context_resolves_the_target_once():
    assert Context().target is LITERT
    context = Context(Options(target_runtime="2.9"))
    assert context.target is context.target is not LITERT


@pytest.mark.parametrize(
    ("dtype", "shape", "reason"),
    [(I64, (2,), "no ABS kernel for int64"), (F32, (1,) * 9, "ABS takes at most 8 dimensions")],
)
def test_illegal_node_has_a_reason(dtype, shape, reason):
    node = create_node(ABS, dtype, shape)
    assert not LITERT.is_legal(node)
    with pytest.raises(DiagnosticError, match=reason):
        LITERT.check_node(node)


def test_release_restricts_ops_dtypes_and_ranks():
    old_target = get_release_target("2.7")
    gelu = create_node(Gelu(), F32, (2,))
    assert LITERT.is_legal(gelu) and not old_target.is_legal(gelu)
    assert LITERT.supports_dtype(ABS, I32) and not old_target.supports_dtype(ABS, I32)
    assert old_target.supports_dtype(ABS, F32)
    product = create_node(MUL, F32, (2,) * 5, (2,))
    assert (LITERT.get_max_rank(product), old_target.get_max_rank(product)) == (8, 4)


def test_release_restricts_file_features():
    targets = [get_release_target(release) for release in ("2.9", "2.10", "2.14")]
    assert [target.supports_dense_channel_scales for target in targets] == [False, True, True]
    assert [target.supports_offset_buffers for target in targets] == [False, False, True]


def test_custom_op_does_not_use_the_row_of_a_builtin_with_its_name():
    op = ForeignOp("ABS", b"", (TensorType(I64, (2,)),))
    assert LITERT.get_version(create_node(op, I64, (2,))) == 1


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (ScaleLimit(5), True),
        (ScaleLimit(4), False),
        (ScaleLimit(5, uses_product=True), False),
        (ScaleLimit(min_input_scale=1), True),
        (ScaleLimit(min_input_scale=2), False),
    ],
)
def test_scale_limit(limit, expected):
    assert limit.accepts_scales([2, 4], 1) is expected
