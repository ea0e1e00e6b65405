"""The Graphviz writer. Constants are listed in the labels of their users."""

import itertools
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path

from batchconv._utils.printing import sanitize_text
from batchconv.ir import GetResult, Graph, Input, Model, Node, NoValue, Op, TensorType
from batchconv.ir.types import RESULTS
from batchconv.ops.elementwise import Unary
from batchconv.ops.opaque import Opaque, get_display_name

_MAX_LABEL_ELEMENTS = 8
_MAX_LABEL_CONSTANTS = 10  # dot rejects strings of over 16,384 bytes
_MAX_LINE_LENGTH = 200


def write_graphviz(model: Model, path: Path) -> None:
    id_counter = itertools.count()
    lines = ["digraph model {", 'node [shape=box, fontname="Helvetica"]', 'edge [fontname="Helvetica", fontsize=10]']
    for key, graph in model.signatures.items():
        lines += _render_cluster(f"cluster_{next(id_counter)}", key, graph, id_counter)
    path.write_text("\n".join([*lines, "}", ""]), encoding="utf-8")


def _escape_label(*lines: str) -> str:
    """Join `lines` into a quoted DOT string, escaping backslashes, quotes and entities."""
    truncated = (sanitize_text(line)[:_MAX_LINE_LENGTH] for line in lines if line)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in truncated)
    return '"' + "\\n".join(escaped) + '"'


def _format_type(type: TensorType) -> str:
    if type.quant is None or len(type.quant.scales) != 1:
        return str(type) + " quantized" * (type.quant is not None)
    return f"{type} scale {type.quant.scales[0]:.4g} zero {type.quant.zero_points[0]}"


def _format_constant(node: Node) -> str:
    assert node.constant_data is not None
    value = node.value if node.constant_data.size <= _MAX_LABEL_ELEMENTS else None
    return _format_type(node.type) + ("" if value is None else f" = {value.ravel().tolist()}")


def _format_label(node: Node) -> str:
    if node.constant_data is not None:
        return _escape_label(_format_constant(node))
    constants = [f"{index}: {_format_constant(x)}" for index, x in enumerate(node.inputs) if x.is_constant]
    if (omitted_count := len(constants) - _MAX_LABEL_CONSTANTS) > 0:
        constants[_MAX_LABEL_CONSTANTS:] = [f"and {omitted_count} more"]
    return _escape_label(
        get_display_name(node.op), node.origin.name, ", ".join(_format_attributes(node.op)), *constants
    )


def _format_attributes(op: Op) -> Iterator[str]:
    """Yield `name=value` for each attribute of `op` that differs from its default."""
    if isinstance(op, Opaque):
        yield from (f"{key}={value}" for key, value in op.builtin.fields.items())
    elif is_dataclass(op) and not isinstance(op, Unary):
        for field in fields(op):
            value = getattr(op, field.name)
            if field.compare and field.name != "name" and value is not field.default and not isinstance(value, Graph):
                yield f"{field.name}={getattr(value, 'name', value)}"


def _render_cluster(name: str, title: str, graph: Graph, id_counter: Iterator[int]) -> Iterator[str]:
    yield f"subgraph {name} {{ label={_escape_label(title)}"
    ids: dict[Node, str] = {}
    input_names, results = {node: key for key, node in graph.inputs.items()}, set(graph.outputs.values())
    for node in graph:
        if isinstance(node.op, GetResult):
            ids[node] = ids[node.inputs[0]]
        elif not isinstance(node.op, NoValue) and (node in results or not node.is_constant):
            ids[node] = node_id = f"n{next(id_counter)}"
            if isinstance(node.op, Input):
                yield f"{node_id} [shape=ellipse, label={_escape_label(input_names.get(node, node.origin.name))}]"
                continue
            yield f"{node_id} [label={_format_label(node)}]"
            for x in node.inputs:
                if x in ids and not x.is_constant:
                    edge_attributes = (
                        "style=dashed" if x.dtype is RESULTS else f"label={_escape_label(_format_type(x.type))}"
                    )
                    yield f"{ids[x]} -> {node_id} [{edge_attributes}]"
            roles = node.op.encode().subgraph_fields if node.op.subgraphs else ()
            for role, subgraph in zip(roles, node.op.subgraphs):
                heading = f"{role.removesuffix('SubgraphIndex')} of {node.origin.name}"
                yield from _render_cluster(f"cluster_{next(id_counter)}", heading, subgraph, id_counter)
    for key, node in graph.outputs.items():
        node_id = f"n{next(id_counter)}"
        yield f"{node_id} [shape=ellipse, label={_escape_label(key)}]"
        yield f"{ids[node]} -> {node_id} [label={_escape_label(_format_type(node.type))}]"
    yield "}"
