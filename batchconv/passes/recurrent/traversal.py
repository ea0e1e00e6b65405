"""Replacing multi-result nodes. A rewrite rule cannot, because it replaces one value at a time."""

from collections.abc import Callable, Mapping, Sequence

from batchconv.builder import Builder, Context, Pass, ReplacementHistory
from batchconv.diagnostics import ConversionError, DiagnosticError
from batchconv.ir import GetResult, Graph, Node
from batchconv.passes.rewriter import is_quantized

# Receives a multi-result node and the indices of its used results. Returns a value for each of those indices, or None.
type ResultRewriter = Callable[[Builder, Node, Sequence[int]], Mapping[int, Node] | None]


def replace_results(graph: Graph, rewrite: ResultRewriter, context: Context, lineage: ReplacementHistory) -> Graph:
    """Apply `rewrite` to each multi-result node of `graph`, innermost subgraphs first."""
    b = Builder(context)
    b.graph = graph
    used_indices: dict[Node, list[int]] = {}
    for node in graph:
        if isinstance(node.op, GetResult):
            used_indices.setdefault(node.producer, []).append(node.op.index)
    node_map: dict[Node, Node] = {}
    replacements: dict[Node, Mapping[int, Node]] = {}
    for node in graph:
        op, inputs = node.op, tuple(node_map[x] for x in node.inputs)
        if isinstance(op, GetResult) and node.producer in replacements:
            node_map[node] = replacements[node.producer][op.index]
            continue
        if (subgraphs := tuple(replace_results(x, rewrite, context, []) for x in op.subgraphs)) != op.subgraphs:
            op = op.replace_subgraphs(*subgraphs)
        b.origin = node.origin
        try:
            if op is node.op and inputs == node.inputs:
                node_map[node] = node
            elif op.has_declared_type or is_quantized(node):
                node_map[node] = b.create_node(op, inputs, node.type)
            else:
                node_map[node] = b.emit(op, *inputs)
            if node in used_indices and (results := rewrite(b, node_map[node], used_indices[node])) is not None:
                replacements[node] = results
        except DiagnosticError as error:
            raise ConversionError([error.to_problem(node.origin)]) from error
    if not replacements and all(old is new for old, new in node_map.items()):
        return graph
    lineage.append(node_map)
    return graph.remap(node_map)


def report_declined_loop(b: Builder, node: Node, form: str, reason: str) -> None:
    """Record why the loop `node` does not take `form`, and warn if the `recurrent` option requested that form."""
    message = f"the loop is not {form}, because {reason}"
    b.remarks.record_missed(Pass.LOWER, node.origin, message)
    if b.context.options.recurrent == form:
        b.remarks.warn(f"{node.origin}: {message}.")
