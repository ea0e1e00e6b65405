"""Transcendental functions, activations, and arithmetic that is guarded against zeros."""

from batchconv.builder import Builder
from batchconv.decompositions import special_functions
from batchconv.ir import Node
from batchconv.ops import elementwise as ops
from batchconv.readers.tensorflow.registry import importer


def _register_unary(name: str, function: special_functions.Function) -> None:
    @importer(name, any_rank=True)
    def apply(b: Builder, x: Node) -> Node:
        return function(b, x)


_register_unary("Acos", special_functions.acos)
_register_unary("Acosh", special_functions.acosh)
_register_unary("Asin", special_functions.asin)
_register_unary("Asinh", special_functions.asinh)
_register_unary("Atan", special_functions.atan)
_register_unary("Atanh", special_functions.atanh)
_register_unary("Cosh", special_functions.cosh)
_register_unary("Digamma", special_functions.digamma)
_register_unary("Expm1", special_functions.expm1)
_register_unary("Lgamma", special_functions.lgamma)
_register_unary("Log1p", special_functions.log1p)
_register_unary("Selu", special_functions.selu)
_register_unary("Sinh", special_functions.sinh)
_register_unary("Softplus", special_functions.softplus)
_register_unary("Softsign", special_functions.softsign)
_register_unary("Tan", special_functions.tan)
importer("Atan2", any_rank=True)(special_functions.atan2)


def _mask_where_zero(b: Builder, guard: Node, value: Node) -> Node:
    return b.select(b.binary(ops.EQUAL, guard, 0), 0, value)


@importer("DivNoNan", any_rank=True)
def div_no_nan(b: Builder, x: Node, y: Node) -> Node:
    return _mask_where_zero(b, y, b.div(x, y))


@importer("MulNoNan", any_rank=True)
def mul_no_nan(b: Builder, x: Node, y: Node) -> Node:
    return _mask_where_zero(b, y, b.mul(x, y))


@importer("Xdivy", any_rank=True)
def xdivy(b: Builder, x: Node, y: Node) -> Node:
    return _mask_where_zero(b, x, b.div(x, y))


@importer("Xlogy", any_rank=True)
def xlogy(b: Builder, x: Node, y: Node) -> Node:
    return _mask_where_zero(b, x, b.mul(x, b.emit(ops.LOG, y)))


@importer("Xlog1py", any_rank=True)
def xlog1py(b: Builder, x: Node, y: Node) -> Node:
    return _mask_where_zero(b, x, b.mul(x, special_functions.log1p(b, y)))
