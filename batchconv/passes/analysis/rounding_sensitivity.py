"""Finding rounding-sensitive nodes, whose arithmetic must not be reassociated."""

from batchconv.builder.emitter import Emitter
from batchconv.diagnostics import Origin
from batchconv.ir import GetResult, Graph, Node
from batchconv.ops.control import While
from batchconv.ops.elementwise import DIV, LOG, POW, RSQRT, SQRT
from batchconv.ops.shape import Range
from batchconv.passes.analysis.angle_bounds import can_have_large_angle
from batchconv.passes.patterns import cache_per_graph

_SINGULAR_AT_ZERO = {op.name for op in (LOG, POW, RSQRT, SQRT)}


def is_rounding_sensitive(b: Emitter) -> bool:
    """Return whether the current node reaches a discontinuity, singularity or large angle through elementwise ops.

    `floor(x / 49 * 7)` is not `floor(x * (7 / 49))`, and `log(x + 1 + 1e-10)` is not `log(x + 1)`.
    """
    if b.outer is not None:
        enclosing, node = b.outer
        # A loop's results are compared by its condition, and enter its body again.
        if isinstance(node.op, While) or is_rounding_sensitive(enclosing):
            return b.origin in _find_with_sensitive_outputs(b.graph)
    return b.origin in _find_with_insensitive_outputs(b.graph)


def _find_sensitive_origins(graph: Graph, sensitive: set[Node]) -> set[Origin]:
    for node in reversed(list(graph)):
        op = node.op
        if op.elementwise:
            if op.discontinuous or op.name in _SINGULAR_AT_ZERO or node in sensitive or can_have_large_angle(node):
                sensitive.update(node.inputs)
            elif op.name == DIV.name:
                sensitive.add(node.inputs[1])
        elif (
            op.subgraphs
            or isinstance(op, Range)
            or (node in sensitive and (op.moves_data or isinstance(op, GetResult)))
        ):
            sensitive.update(node.inputs)
    return {node.origin for node in sensitive}


_find_with_insensitive_outputs = cache_per_graph(lambda graph: _find_sensitive_origins(graph, set()))
_find_with_sensitive_outputs = cache_per_graph(
    lambda graph: _find_sensitive_origins(graph, set(graph.outputs.values()))
)
