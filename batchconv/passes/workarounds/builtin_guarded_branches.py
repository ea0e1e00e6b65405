"""Preventing LiteRT from preparing a branch for shapes that its predicate excludes."""

from batchconv.builder import Builder
from batchconv.builder.outlining import create_subgraph, inline
from batchconv.ir import GetResult, Graph, Input, Node
from batchconv.ir.dims import is_static, multiply_dims
from batchconv.ir.types import I32
from batchconv.ops.control import Copy, If
from batchconv.ops.convolution import Pool2D
from batchconv.ops.elementwise import ADD
from batchconv.ops.linear import WeightedOp
from batchconv.ops.reduce import Reduce
from batchconv.ops.shape import ExpandDims, Reshape, ShapeOf, Transpose
from batchconv.passes.patterns import is_broadcastable_to
from batchconv.passes.rewriter import rewrite_rule

_UNCONSTRAINED_OPS = (Copy, ExpandDims, GetResult, Reduce, ShapeOf, Transpose)


@rewrite_rule(If)
def defer_guarded_branches(b: Builder, node: Node) -> Node | None:
    """IF prepares both branches, so a convolution guarded by `box_count > 0` fails on an empty batch.

    Preparation stops at a dynamic tensor, so this makes the operands dynamic.
    """
    predicate, *operands = node.inputs
    branches = node.op.subgraphs
    if not any(map(_has_dynamic_shape, operands)) or any(map(_is_deferred, branches)):
        return None
    if not _is_shape_predicate(predicate) and not any(
        _has_shape_constraint(x) for branch in branches for x in branch.walk()
    ):
        return None
    deferred = [_defer_branch(b, branch) for branch in branches]
    if not any(map(_is_deferred, deferred)):
        return None
    return b.create_node(If(*deferred), [*node.inputs, b.ints(0)], node.type)


def _has_dynamic_shape(x: Node) -> bool:
    return not is_static(x.shape) and not x.dtype.names and not x.dtype.hasobject and not x.type.quant


def _is_shape_predicate(predicate: Node) -> bool:
    pending, seen = [predicate], set[Node]()
    while pending:
        if isinstance((node := pending.pop()).op, ShapeOf):
            return True
        if node not in seen and node.rank <= 1 and node.dtype.kind in "bi":
            seen.add(node)
            pending += node.inputs
    return False


def _has_shape_constraint(node: Node) -> bool:
    """Whether preparing `node` can fail for some values of its operands' unknown dimensions."""
    op, operands = node.op, node.inputs
    if isinstance(op, _UNCONSTRAINED_OPS) or all(x.type.ranked and is_static(x.shape) for x in (node, *operands)):
        return False
    if not all(x.type.ranked for x in operands):
        return True
    if op.elementwise:
        return not all(is_broadcastable_to(x, node) for x in operands)
    if isinstance(op, Reshape):
        return multiply_dims(operands[0].shape) != multiply_dims(node.shape)
    if isinstance(op, WeightedOp | Pool2D):
        return not all(is_static(x.shape[1:]) for x in operands)
    return bool(operands)


def _is_deferred(branch: Graph) -> bool:
    return any(isinstance(node.op, Copy) and node.inputs[1].op == ADD for node in branch)


def _defer_branch(b: Builder, branch: Graph) -> Graph:
    """Return `branch` with an additional zero input, which makes the shapes of its operands data-dependent."""
    inputs, zero = [b.input(x.type) for x in branch.inputs.values()], b.input(b.const(0, I32).type)
    if all(isinstance(node.op, Input) or node.is_constant for node in branch):
        return create_subgraph([*branch.inputs.values(), zero], branch.outputs.values())
    gated = [
        b.create_node(Copy(), [x, b.add(b.shape_of(x), zero)], x.type) if _has_dynamic_shape(x) else x for x in inputs
    ]
    return create_subgraph([*inputs, zero], inline(b, branch, gated))
