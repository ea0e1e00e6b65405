"""Integer input types and the `input_stats` option."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from batchconv.builder import Builder, Context
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem
from batchconv.ir import DType, Graph, Input, Node, Op, QuantizationParameters
from batchconv.ir.image_layout import infer_image_layout
from batchconv.ir.quantized_arrays import quantize_array
from batchconv.ir.types import F32, I16, U8
from batchconv.options import Options
from batchconv.options.application import Normalization
from batchconv.quantize.graphs import emit_dequantize, rebuild
from batchconv.quantize.parameters import compute_stats_quantization, shift_zero_point
from batchconv.quantize.settings import map_inputs_by_name, strip_output_index
from batchconv.targets.stubs import make_quantized_type


def get_interface_dtype(name: str | None) -> DType:
    return np.dtype(name or F32)


def get_input_quantization(graph: Graph, options: Options, dtype: DType) -> dict[Node, QuantizationParameters]:
    """Return the parameters in `dtype` that `input_stats` specifies for the inputs of `graph`.

    The statistics refer to `input_type`, or to uint8 if the input is a float, as in TOCO.
    """
    if (stats_dtype := get_interface_dtype(options.input_type)) == F32:
        stats_dtype = I16 if dtype == I16 else U8
    inputs, quants = map_inputs_by_name(graph), {}
    for name, (mean, deviation) in (_derive_pixel_stats(graph, options) | dict(options.input_stats or {})).items():
        if node := inputs.get(strip_output_index(name)):
            try:
                quants[node] = shift_zero_point(
                    compute_stats_quantization(mean, deviation, stats_dtype), stats_dtype, dtype
                )
            except DiagnosticError as error:
                raise ConversionError([error.to_problem(Origin(name, "input_stats of"))]) from error
    return quants


def _derive_pixel_stats(graph: Graph, options: Options) -> dict[str, Sequence[float]]:
    """Return `normalize` as the statistics of each image input that becomes uint8, so that it takes raw pixels."""
    stats: dict[str, Sequence[float]] = {}
    if options.normalize is not None and options.input_type == "uint8":
        for name, node in graph.inputs.items():
            if node.dtype == F32 and (layout := infer_image_layout(node.type)):
                mean, std = Normalization.from_option(options.normalize, layout.channel_count)
                if len(mean) == 1 and 0 <= mean[0] <= 255:
                    stats[name] = mean[0], std[0]
    return stats


def create_quantized_input(b: Builder, node: Node, dtype: DType, quant: QuantizationParameters) -> Node:
    assert isinstance(node.op, Input)
    type, default = make_quantized_type(node.type, dtype, quant), node.op.default
    return b.input(type, None if default is None else np.asarray(quantize_array(np, default, type)))


def quantize_graph_inputs(graph: Graph, context: Context, counterparts: dict[Node, Node] | None = None) -> Graph:
    """Return the float `graph` with each float input replaced by an `input_type` input and a DEQUANTIZE."""
    if (dtype := get_interface_dtype(context.options.input_type)) == F32:
        return graph
    b, quants = Builder(context), get_input_quantization(graph, context.options, dtype)
    if missing_names := [name for name, node in graph.inputs.items() if node.dtype == F32 and node not in quants]:
        raise ConversionError(
            Problem(Origin(name, "input"), "input_stats has no entry for this input") for name in missing_names
        )

    def rewrite_node(node: Node, op: Op, inputs: tuple[Node, ...]) -> Node | None:
        return emit_dequantize(b, create_quantized_input(b, node, dtype, quants[node])) if node in quants else None

    rebuilt = rebuild(graph, b, rewrite_node, counterparts)
    inputs = {name: node.inputs[0] if node.inputs else node for name, node in rebuilt.inputs.items()}
    return replace(rebuilt, inputs=inputs)
