import pytest

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import SymbolicDim
from batchconv.ir.dims import broadcast, derive, divide, multiply_dims


def test_a_batch_survives_flattening_and_unflattening():
    batch = SymbolicDim.create()
    assert divide(multiply_dims((batch, 32, 768)), 32 * 768) == batch
    assert divide(multiply_dims((batch, 32, 768)), batch * 768) == 32


def test_only_equal_computations_give_equal_symbols():
    a, b = SymbolicDim.create(), SymbolicDim.create()
    assert a * b == b * a and a + a == 2 * a and a + 1 == a + 1 and a * 0 == 0
    assert len({a, b, a + 1, a + 2, a + b, divide(a, 2), derive("other", a, 2)}) == 7


def test_an_unknown_length_may_be_one_when_it_broadcasts():
    a, b = SymbolicDim.create(), SymbolicDim.create()
    assert broadcast((a, 1, a), (5, b, 1)) == (5, b, a)
    assert broadcast((a,), (b,))[0] not in (a, b)
    with pytest.raises(DiagnosticError, match="do not broadcast"):
        broadcast((2, 3), (2,))
