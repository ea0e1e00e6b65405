"""The frozen GraphDef writer, whose output runs in TensorFlow."""

from pathlib import Path

from batchconv.builder import Context
from batchconv.diagnostics import ConversionError, DiagnosticError, format_names
from batchconv.ir import Model
from batchconv.writers.graphdef.graphs import GraphWriter
from batchconv.writers.graphdef.nodes import NodeWriter

__all__ = ["write_graphdef"]


def write_graphdef(model: Model, path: Path, context: Context) -> None:
    """Write `model` to `path`. The placeholders and output nodes are named after the model's inputs and outputs."""
    if len(model.signatures) > 1:
        raise DiagnosticError(
            "a GraphDef has no signatures", f"Choose one of {format_names(list(model.signatures))} by --signature."
        )
    (graph,) = model.signatures.values()
    with path.open("wb") as file:
        writer = NodeWriter(file)
        inputs = {name: writer.reserve_name(name) for name in graph.inputs}
        outputs = {
            name: writer.reserve_name(name) for name, x in graph.outputs.items() if graph.inputs.get(name) is not x
        }
        for name, node_name in (*inputs.items(), *outputs.items()):
            if node_name != name.removesuffix(":0"):
                context.remarks.warn(f"{name!r} is named {node_name!r} in the GraphDef.")
        placeholders = [
            writer.add("Placeholder", x.dtype, (), inputs[name], dtype=x.dtype, shape=x.type)
            for name, x in graph.inputs.items()
        ]
        graph_writer = GraphWriter(writer)
        results = graph_writer.write(graph, placeholders)
        if graph_writer.problems:
            raise ConversionError(graph_writer.problems)
        for name, result in zip(graph.outputs, results):
            if name in outputs:
                writer.apply("Identity", result, name=outputs[name])
