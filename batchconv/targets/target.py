"""The data that describes a target, and the queries on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, Op
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.types import get_dtype_name

CUSTOM = "CUSTOM"  # the row of every custom operator that the application provides


class WorkaroundGroup(StrEnum):
    """The runtime component whose defects a rule avoids."""

    XNNPACK = "xnnpack"
    BUILTIN_KERNELS = "builtin_kernels"
    GPU_ACCELERATOR = "gpu_accelerator"


class ScaleLimit(NamedTuple):
    """The scales that a quantized kernel can rescale between."""

    max_ratio: float = math.inf  # of the largest operand scale to the result scale, exclusive
    uses_product: bool = False  # the ratio is that of the product of the first two operand scales instead
    min_input_scale: float = -math.inf  # exclusive

    def accepts_scales(self, operand_scales: Sequence[float], result_scale: float) -> bool:
        """Return whether the scales are within the limit. `operand_scales` excludes the bias."""
        scale = operand_scales[0] * operand_scales[1] if self.uses_product else max(operand_scales)
        return operand_scales[0] > self.min_input_scale and scale / result_scale < self.max_ratio


class Kernel(NamedTuple):
    """What a target's implementation of one op accepts. Each dtype maps to the operator version that it needs."""

    dtypes: Mapping[DType, int]  # of the data operands; for an op that only moves data, quantized ones too
    quantized: Mapping[DType, int] = {}
    max_rank: int = 8  # of data operands and results: beyond it the runtime fails, or aborts its process
    # Maps the op, its node and the dtype's version to the final version. Raises `DiagnosticError` for an illegal node.
    refine_version: Callable[[Any, Node, int], int] | None = None
    checks_operands: bool = True  # if False, `dtypes`, `quantized` and `max_rank` do not apply
    scale_limit: ScaleLimit = ScaleLimit(1 << 13)  # LiteRT's ADD aborts the process slightly above this ratio
    # Whether the kernel for an activation dtype computes the same function as a float node, where that can differ.
    matches_float: Callable[[Any, Node, DType], bool] | None = None


class Restriction(Protocol):
    """A condition that applies to all of a target's kernels, such as the release of the runtime."""

    def check_node(self, node: Node, version: int) -> None:
        """Raise `DiagnosticError` if `node`, whose operator version is `version`, violates the restriction."""

    def allows_dtype(self, op: Op, dtype: DType, version: int) -> bool:
        """Return whether the kernel of `op` for `dtype`, whose operator version is `version`, is available."""

    def limit_rank(self, node: Node, max_rank: int) -> int:
        """Return the lower of `max_rank` and the restriction's rank limit for `node`."""


@fast_dataclass(eq=False, kw_only=True)
class Target:
    """A runtime that executes the output file. Derive one from another with `dataclasses.replace`."""

    name: str  # as diagnostics print it
    kernels: Mapping[str, Kernel]  # by op name, with a row for every op
    restrictions: tuple[Restriction, ...] = ()
    workarounds: frozenset[WorkaroundGroup]
    max_dimension: int
    supports_dense_channel_scales: bool  # per-channel weights in an integer FULLY_CONNECTED
    supports_hybrid_dense_channel_scales: bool  # the same, with float activations
    supports_offset_buffers: bool  # constants outside the flatbuffer, which a file of over 2 GiB needs
    recurrent_form: str | None = None  # what `recurrent="auto"` selects; None keeps the source's form
    # If False, an unknown batch becomes 1 when the source is read, and any other unknown input dimension is an error.
    supports_dynamic_shapes: bool = True
    supports_int64: bool = True  # if False, int64 inputs, outputs and indices become int32
    supports_control_flow: bool = True  # whether WHILE and IF run on the target's own processor
    supports_variable_tensors: bool = True  # which the fused LSTM needs
    has_arena: bool = False  # batchconv plans the memory of the activations, and writes the plan into the file
    # Maps an option to the values that the target cannot honour, and each of those to the reason.
    rejected_options: Mapping[str, Mapping[object, str]] = field(default_factory=dict)
    rejection_hint: str = ""  # the hint for an illegal node whose diagnostic has none
    accelerator: str | None = None  # "GPU" or "NPU"; None if every operator runs on the CPU
    # Maps a legal node to the reason why `accelerator` leaves it to the CPU, or to None if `accelerator` runs it.
    get_fallback_reason: Callable[[Node], str | None] = lambda _: None
    # If True, `accelerator` has no float arithmetic: inputs and outputs are quantized, and the guard promotes to int16.
    requires_integers: bool = False
    supports_bool_arrays: bool = True  # run-time bool tensors of rank 1 or more
    max_int64_bias: float = 2.0**44  # the 16-bit kernels rescale 48 bits
    delegates_one_partition: bool = False  # `accelerator` runs only the largest partition of each subgraph

    def get_kernel(self, op: Op | type[Op]) -> Kernel:
        """Return the row for `op`. A missing row is a programming error, and raises `KeyError`."""
        return self.kernels[CUSTOM if op.is_foreign else op.name]

    def get_dtypes(self, op: Op | type[Op]) -> Mapping[DType, int]:
        """Return the unquantized dtypes in the row for `op`. Unlike `supports_dtype`, this ignores restrictions."""
        return self.kernels[CUSTOM if op.is_foreign else op.name].dtypes

    def supports_dtype(self, op: Op, dtype: DType) -> bool:
        """Return whether `op` has a kernel for unquantized `dtype` operands that every restriction allows."""
        if (version := self.get_dtypes(op).get(dtype)) is None:
            return False
        return not self.restrictions or all(each.allows_dtype(op, dtype, version) for each in self.restrictions)

    def get_max_rank(self, node: Node) -> int:
        """Return the highest rank that the kernel of `node` accepts under every restriction."""
        max_rank = self.get_kernel(node.op).max_rank
        for restriction in self.restrictions:
            max_rank = restriction.limit_rank(node, max_rank)
        return max_rank

    def get_version(self, node: Node) -> int:
        """Return the operator version of `node`, ignoring restrictions.

        Raises `DiagnosticError` if no kernel accepts it.
        """
        op = node.op
        kernel, version = self.kernels[CUSTOM if op.is_foreign else op.name], 1
        if kernel.checks_operands:
            operands = node.inputs[op.data_operands] or (node,)
            dtype, quant = operands[0].dtype, operands[0].type.quant
            versions = kernel.quantized if quant and not op.moves_data else kernel.dtypes
            if dtype not in versions:
                kind = "quantized " * bool(quant) + get_dtype_name(dtype)
                raise DiagnosticError(f"{self.name} has no {op.name} kernel for {kind}")
            for x in (node, *operands):
                if len(x.shape) > kernel.max_rank:
                    limit = f"takes at most {kernel.max_rank} dimensions"
                    raise DiagnosticError(f"{self.name}'s {op.name} {limit}; got rank {x.rank}")
            version = versions[dtype]
        return kernel.refine_version(op, node, version) if kernel.refine_version else version

    def check_node(self, node: Node) -> None:
        """Raise `DiagnosticError`, with the reason, if `node` is illegal."""
        version = self.get_version(node)
        for restriction in self.restrictions:
            restriction.check_node(node, version)

    def is_legal(self, node: Node) -> bool:
        """Return whether a kernel accepts `node` and every restriction allows it."""
        try:
            self.check_node(node)
        except DiagnosticError:
            return False
        return True

    def is_native(self, node: Node) -> bool:
        """Return whether `node` is legal and does not fall back from the accelerator to the CPU."""
        return self.is_legal(node) and self.get_fallback_reason(node) is None
