"""The metadata that MediaPipe Tasks and the TFLite Task Library read: labels and the normalization of images."""

import os
from dataclasses import replace

import numpy as np

from batchconv.builder import Context
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, format_names
from batchconv.ir import Graph, Model, Node
from batchconv.ir.image_layout import ImageLayout, infer_image_layout
from batchconv.ir.types import F32, FLOATS, U8, get_dtype_name
from batchconv.options.application import NORMALIZE_HINT, Normalization
from batchconv.options.label_file import read_labels
from batchconv.writers.metadata.labels import describe_outputs
from batchconv.writers.metadata.serialization import (
    LABELS_FILE_NAME,
    TensorDescription,
    has_normalization,
    serialize_metadata,
)

_METADATA_NAME = "TFLITE_METADATA"
_MAX_PIXEL_ERROR = 2  # in quantization steps: a mean and deviation of 127.5 are often stored as 128


def add_metadata(model: Model, context: Context) -> Model:
    """Return `model` with the `labels` and `normalize` options in its metadata. Other entries of that are kept."""
    options, graph = context.options, next(iter(model.signatures.values()))
    existing = model.metadata.get(_METADATA_NAME)
    outputs, files = [TensorDescription(name) for name in graph.outputs], dict(model.associated_files)
    option_name = "labels"
    try:
        if options.labels is not None:
            if len(model.signatures) > 1:
                raise DiagnosticError(
                    f"metadata describes one signature, and the model has {format_names(list(model.signatures))}",
                    f"Pass --signature {next(iter(model.signatures))}.",
                )
            labels = read_labels(os.fspath(options.labels))
            outputs = describe_outputs(graph, labels, context.remarks)
            files[LABELS_FILE_NAME] = "\n".join(labels).encode() + b"\n"
        option_name = "normalize"
        inputs = _describe_inputs(graph, context, existing)
        metadata = serialize_metadata(inputs, outputs, existing)
    except DiagnosticError as error:
        raise ConversionError([error.to_problem(Origin(option_name, "option"))]) from error
    return replace(model, metadata={**model.metadata, _METADATA_NAME: metadata}, associated_files=files)


def _describe_inputs(graph: Graph, context: Context, existing: bytes | None) -> list[TensorDescription]:
    options = context.options
    layouts = {name: layout for name, node in graph.inputs.items() if (layout := infer_image_layout(node.type))}
    if options.normalize is not None and not layouts:
        types = ", ".join(f"{name!r} takes {node.type}" for name, node in graph.inputs.items())
        raise DiagnosticError(f"the option applies to an input with a shape such as [1, height, width, 3]; {types}")
    descriptions = []
    for index, (name, node) in enumerate(graph.inputs.items()):
        layout, normalization = layouts.get(name), None
        is_rgb = layout is not None and (layout.axes, layout.channel_count) == ("NHWC", 3)
        if layout and options.normalize is not None:
            normalization = Normalization.from_option(options.normalize, layout.channel_count)
            _check_raw_pixels(name, node, normalization, context)
            if options.labels is not None and len(normalization.mean) > 1:
                context.remarks.warn(
                    "MediaPipe Tasks rejects per-channel normalize values; the Task Library reads them."
                )
        elif is_rgb and node.dtype == F32 and not has_normalization(existing, index):
            raise DiagnosticError(f"MediaPipe requires the option for the float image input {name!r}", NORMALIZE_HINT)
        if is_rgb and options.labels is not None and node.dtype not in (F32, U8):
            context.remarks.warn(
                f"Input {name!r} is {get_dtype_name(node.dtype)}, and MediaPipe accepts only float32 and uint8."
            )
        descriptions.append(TensorDescription(name, _select_content(layout), normalization))
    return descriptions


def _select_content(layout: ImageLayout | None) -> str:
    return {3: "rgb", 1: "grayscale"}.get(layout.channel_count, "") if layout and layout.axes == "NHWC" else ""


def _check_raw_pixels(name: str, node: Node, normalization: Normalization, context: Context) -> None:
    """MediaPipe feeds raw pixels to a uint8 input, so the input's quantization must be the normalization."""
    if node.dtype in FLOATS or (node.type.quant and node.dtype != U8):
        return
    scale, zero_point = (node.type.quant.scales[0], node.type.quant.zero_points[0]) if node.type.quant else (1, 0)
    pixels = np.array([[0], [255]])
    expected = (pixels - np.array(normalization.mean)) / normalization.std
    if np.abs(expected / scale + zero_point - pixels).max() <= _MAX_PIXEL_ERROR:
        return
    reason = (
        f"MediaPipe feeds raw pixels to the integer input {name!r}, which means MEAN,STD = "
        f"{zero_point},{1 / scale:.6g}, but normalize is {normalization.mean},{normalization.std}"
    )
    if context.options.labels is not None and context.options.input_type == "uint8":
        raise DiagnosticError(reason, "Pass --input-type float32.")
    context.remarks.warn(f"{reason}.")
