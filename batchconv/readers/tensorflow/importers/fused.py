"""The fused ops that `optimize_for_inference` and Grappler leave in a graph."""

from collections.abc import Callable, Sequence

from batchconv.builder import Builder
from batchconv.decompositions.convolutions import Ints
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node, Op
from batchconv.ops import elementwise as ops
from batchconv.ops.concatenation import MirrorPad
from batchconv.readers.tensorflow.importers import convolutions, layers, resizes
from batchconv.readers.tensorflow.registry import importer

_ACTIVATIONS: dict[str, Op] = {
    "Relu": ops.RELU,
    "Relu6": ops.RELU6,
    "Elu": ops.ELU,
    "Tanh": ops.TANH,
    "Sigmoid": ops.LOGISTIC,
    "GeluApproximate": ops.Gelu(approximate=True),
    "GeluExact": ops.Gelu(),
}


@importer("FusedPadConv2D")
def pad_and_convolve(
    b: Builder, x: Node, paddings: Node, filters: Node, *, mode: str, strides: Ints, padding: str
) -> Node:
    mirrored = b.emit(MirrorPad(symmetric=mode == "SYMMETRIC"), x, paddings)
    return convolutions.conv_2d(b, mirrored, filters, strides=strides, padding=padding)


@importer("FusedResizeAndPadConv2D")
def resize_pad_and_convolve(
    b: Builder,
    x: Node,
    size: Node,
    paddings: Node,
    filters: Node,
    *,
    mode: str,
    strides: Ints,
    padding: str,
    resize_align_corners: bool = False,
) -> Node:
    resized = b.cast(resizes.resize_bilinear(b, x, size, align_corners=resize_align_corners), x.dtype)
    return pad_and_convolve(b, resized, paddings, filters, mode=mode, strides=strides, padding=padding)


def _apply_fused_ops(
    b: Builder, y: Node, steps: Sequence[str], arguments: Sequence[Node], layout: str, epsilon: float, alpha: float
) -> Node:
    """Apply the fused `steps` to `y`. Each step consumes its operands from the start of `arguments`."""
    remaining = list(arguments)

    def pop_arguments(count: int) -> list[Node]:
        if len(remaining) < count:
            raise DiagnosticError(f"too few operands for fused_ops {', '.join(steps)}; got {len(arguments)} arguments")
        return [remaining.pop(0) for _ in range(count)]

    for step in steps:
        if step == "BiasAdd":
            y = layers.bias_add(b, y, pop_arguments(1)[0], data_format=layout)
        elif step == "FusedBatchNorm":
            y = layers.batch_norm(b, y, *pop_arguments(4), epsilon=epsilon, data_format=layout, is_training=False)[0]
        elif step in ("Add", "Prelu"):
            y = b.emit(ops.ADD if step == "Add" else ops.PRELU, y, *pop_arguments(1))
        elif step == "LeakyRelu":
            y = b.emit(ops.LeakyRelu(alpha), y)
        elif step in _ACTIVATIONS:
            y = b.emit(_ACTIVATIONS[step], y)
        else:
            raise DiagnosticError(f"the fused step {step!r} is not supported")
    if remaining:
        raise DiagnosticError(
            f"too many operands for fused_ops {', '.join(steps)}: {len(remaining)} of {len(arguments)} arguments are "
            "unused"
        )
    return y


def _register_fused_convolution(convolve: Callable[..., Node], *names: str) -> None:
    @importer(*names)
    def fused_convolution(
        b: Builder,
        x: Node,
        filters: Node,
        *arguments: Node,
        strides: Ints,
        padding: str,
        explicit_paddings: Ints = (),
        data_format: str = "NHWC",
        filter_format: str = "HWIO",
        dilations: Ints = (),
        fused_ops: Sequence[str] = (),
        epsilon: float = 1e-4,
        leakyrelu_alpha: float = 0.2,
    ) -> Node:
        if filter_format != "HWIO":
            raise DiagnosticError(f"the filter format {filter_format!r} is not supported")
        layout = {"data_format": data_format, "dilations": dilations, "explicit_paddings": explicit_paddings}
        y = convolve(b, x, filters, strides=strides, padding=padding, **layout)
        return _apply_fused_ops(b, y, fused_ops, arguments, data_format, epsilon, leakyrelu_alpha)


_register_fused_convolution(convolutions.conv_2d, "_FusedConv2D")
_register_fused_convolution(convolutions.depthwise_conv_2d, "_FusedDepthwiseConv2dNative", "FusedDepthwiseConv2dNative")


@importer("_FusedMatMul")
def fused_matmul(
    b: Builder,
    x: Node,
    y: Node,
    *arguments: Node,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fused_ops: Sequence[str] = (),
    epsilon: float = 1e-4,
    leakyrelu_alpha: float = 0.2,
) -> Node:
    product = layers.matmul(b, x, y, transpose_a=transpose_a, transpose_b=transpose_b)
    return _apply_fused_ops(b, product, fused_ops, arguments, "NHWC", epsilon, leakyrelu_alpha)
