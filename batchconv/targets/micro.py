"""TFLite Micro, with its reference kernels."""

from dataclasses import replace

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, Op
from batchconv.ir.dims import is_static
from batchconv.targets.litert import LITERT
from batchconv.targets.micro_kernels import CONSTANT_HINT, KERNELS
from batchconv.targets.target import WorkaroundGroup

_NO_HYBRID_LAYERS = "TFLite Micro has no kernels for quantized weights with float activations; use quantize='int8'"


class StaticShapeRestriction:
    """The runtime plans memory from the stored shapes, so no shape may depend on a run-time value."""

    def check_node(self, node: Node, version: int) -> None:
        for type in node.type.results or (node.type,):
            if not type.ranked or not is_static(type.shape):
                reason = f"TFLite Micro needs static shapes, but the result of {node.op.name} is {type}"
                raise DiagnosticError(reason, CONSTANT_HINT)
            if 0 in type.shape and type.shape != (0,):
                raise DiagnosticError(f"TFLite Micro has no empty tensors, but the result of {node.op.name} is {type}")

    def allows_dtype(self, op: Op, dtype: DType, version: int) -> bool:
        return True

    def limit_rank(self, node: Node, max_rank: int) -> int:
        return max_rank


MICRO = replace(
    LITERT,
    name="TFLite Micro",
    kernels=KERNELS,
    restrictions=(StaticShapeRestriction(),),
    workarounds=frozenset({WorkaroundGroup.BUILTIN_KERNELS, WorkaroundGroup.XNNPACK}),  # verification uses LiteRT too
    rejection_hint="Cut the graph before or after this op with the inputs and outputs options, or use target='cpu'.",
    supports_offset_buffers=False,
    has_arena=True,
    supports_dynamic_shapes=False,
    supports_int64=False,
    recurrent_form="fused",
    rejected_options={
        "quantize": {
            "float16": "TFLite Micro cannot read float16 constants; use quantize='int8'",
            "dynamic": _NO_HYBRID_LAYERS,
            "int4": _NO_HYBRID_LAYERS,
            "uint8": "TFLite Micro has no uint8 kernels; use quantize='int8'",
        },
        "allow_flex_ops": {True: "TFLite Micro has no Flex delegate"},
    },
)
