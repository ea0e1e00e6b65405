"""Run-time checks that fail if an input is smaller than a convolution or pooling window.

TensorFlow fails or returns an empty tensor in that case. XNNPACK returns one row of invalid values.
"""

from dataclasses import replace

from batchconv.builder import Builder, Context
from batchconv.ir import Dim, Graph, Node, SymbolicDim, TensorType
from batchconv.ir.dims import replace_axis
from batchconv.ops.concatenation import Pad
from batchconv.ops.control import If, While
from batchconv.ops.convolution import Convolution, Pool2D
from batchconv.ops.opaque import After
from batchconv.ops.slicing import Gather
from batchconv.ops.windows import Padding
from batchconv.passes.rewriter import rewrite_rule


def check_windows(graph: Graph, context: Context) -> Graph:
    """Each check gathers the last row of the first window. Unlike a slice, that fails only when the model is run."""
    checks: dict[Dim, tuple[Node, int, int]] = {}  # keyed by the output length that would be incorrect
    sources: dict[Dim, Dim] = {}  # of the lengths that are 1 wherever their source is
    for node in graph:
        if not isinstance(op := node.op, Convolution | Pool2D):
            continue
        windows = op.windows if isinstance(op, Pool2D) else op.get_windows(node.inputs[1].shape)
        for axis, window in enumerate(windows, 1):
            if isinstance(length := node.inputs[0].shape[axis], SymbolicDim):
                source = sources.get(length, length)
                if window.padding is Padding.SAME or window.extent == 1:
                    sources[node.shape[axis]] = source
                elif not _has_sufficient_padding(node.inputs[0], axis, window.extent):
                    checks.pop(source, None)  # the single row of `source` would fail this check too
                    checks[node.shape[axis]] = node, axis, window.extent
    if not checks:
        return graph
    b, rows = Builder(context), []
    for node, axis, extent in checks.values():
        b.origin, x = node.origin, node.inputs[0]
        rows.append(
            b.create_node(Gather(axis), [x, b.ints(extent - 1)], x.type.replace_shape(replace_axis(x.shape, axis)))
        )
    return replace(graph, effects=(*graph.effects, b.create_node(After(), rows, TensorType.from_results())))


def _has_sufficient_padding(x: Node, axis: int, extent: int) -> bool:
    """Return whether the constant padding of `x` extends any nonempty `axis` to at least `extent`."""
    amounts = x.inputs[1].ints if isinstance(x.op, Pad) else None
    return amounts is not None and sum(amounts[2 * axis : 2 * axis + 2]) >= extent - 1


@rewrite_rule(If, While)
def check_nested_windows(b: Builder, node: Node) -> Node | None:
    graphs = node.op.subgraphs
    if any(isinstance(effect.op, After) for graph in graphs for effect in graph.effects):
        return None
    checked = tuple(check_windows(graph, b.context) for graph in graphs)
    return None if checked == graphs else b.create_node(node.op.replace_subgraphs(*checked), node.inputs, node.type)
