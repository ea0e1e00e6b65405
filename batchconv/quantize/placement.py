"""Selecting the nodes that compute in integers, and their quantization parameters."""

from collections.abc import Container, Iterable, Mapping, Set
from typing import NamedTuple

from batchconv.builder import Context
from batchconv.builder.nonfinite import is_nonfinite_test
from batchconv.diagnostics import Origin
from batchconv.ir import DType, GetResult, Node, QuantizationParameters
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F32, FLOATS, I16
from batchconv.ops.concatenation import Concat, Pack
from batchconv.ops.elementwise import ADD, LOG, MAXIMUM, MUL, RSQRT, SQRT
from batchconv.ops.linear import BatchMatMul, L2Normalization, WeightedOp
from batchconv.ops.opaque import get_display_name
from batchconv.ops.quantization import FakeQuant
from batchconv.ops.reduce import MEAN, SUM, TopK
from batchconv.ops.shape import Reshape
from batchconv.quantize.constraints import get_fixed_output_quantization, has_kernel, is_integer_zero_test
from batchconv.quantize.graphs import UseMap, get_activation_operands, is_real
from batchconv.quantize.parameters import (
    Range,
    compute_range_quantization,
    get_qat_quantization,
    has_same_levels,
    widen_to_int16,
)
from batchconv.quantize.ranges import Ranges, get_clamp_range
from batchconv.quantize.weight_only import get_weight_operands

_MAX_MAGNITUDE_RATIO = 8
_MAX_TABLE_RANGE_RATIO = 128  # a table has 256 segments of positive values, and half of them may be headroom
_VARIANCE_OPS = (ADD.name, MAXIMUM.name, MEAN.name, MUL.name, Reshape.name, SUM.name)


def inherits_input_quantization(node: Node) -> bool:
    """Return whether `node` takes the quantization of its single real operand, and so has no selectable precision."""
    if (
        not node.op.shares_scale
        and node.op.scale_constraint is not ScaleConstraint.NO_REAL_OUTPUT
        and not isinstance(node.op, FakeQuant)
    ):
        return False
    return sum(map(is_real, node.inputs)) == 1 == len(get_activation_operands(node))


class Candidates:
    """The nodes that can compute in integers, and the float fallback reason of each other node."""

    def __init__(
        self,
        uses: UseMap,
        ranges: Ranges,
        dtype: DType,
        context: Context,
        float_origins: Container[Origin],
        observed_nodes: Container[Node],
    ) -> None:
        self.nodes: dict[Node, None] = {}
        self.reasons: dict[Node, str] = {}
        self._uses, self._ranges, self._dtype, self._observed_nodes = uses, ranges, dtype, observed_nodes
        self._options, self._target = context.options, context.target
        # The accuracy guard measures the effect of values that round to zero.
        is_guarded = self._options.accuracy_guard and bool(observed_nodes)
        self._zero_tests = {node for node in uses.nodes if is_guarded and is_integer_zero_test(node, self._target)}
        self._exact, self._variances = _find_exact_arithmetic(uses, self._zero_tests), _find_variance_nodes(uses.nodes)
        # Rounding could turn the operand of such a node into zero, so its variance stays in floats too.
        roots = list(filter(self._exceeds_table, uses.nodes)) if self._target.requires_integers else []
        self._beyond_tables = _find_variance_nodes(roots).union(roots)
        self._tested = _find_nonfinite_tests(uses)
        self._rounding_sensitive = set[Node]()  # rounding-sensitive floats, and their dependents up to the next layer
        for node in uses.nodes:
            if not node.inputs or not any(x.dtype in FLOATS or is_real(x) for x in (node, *node.inputs)):
                continue
            if node.op.writes_variable_tensor:  # quantized together with its user
                continue
            if isinstance(node.op, GetResult) and node.inputs[0] not in self.nodes:
                self._rounding_sensitive.update([node] if node.inputs[0] in self._rounding_sensitive else [])
            elif node.origin in float_origins and not inherits_input_quantization(node):
                self.reasons[node] = "keep_float matches this layer"
            elif reason := self._get_float_fallback_reason(node):
                self.reasons[node] = reason
            else:
                self.nodes[node] = None

    def has_wide_range(self, node: Node) -> bool:
        """Return whether the values of `node` span too many orders of magnitude for 8 bits."""
        return node.op.has_wide_range or node in self._variances

    def needs_exact_values(self, node: Node) -> bool:
        """Return whether `node` becomes an index, a size or a decision, or is tested for NaN or infinity."""
        return node in self._exact or node in self._tested

    def _get_float_fallback_reason(self, node: Node) -> str:
        op = node.op
        reals = [x for x in (node, *node.inputs) if is_real(x)]
        is_supported = bool(reals) and has_kernel(node, self._dtype, self._target)
        is_zero_test = node in self._zero_tests and not self.needs_exact_values(node.inputs[0])
        if not is_supported or (op.scale_constraint is ScaleConstraint.UNQUANTIZED and not is_zero_test):
            self._rounding_sensitive.update([] if node.op.subgraphs or isinstance(node.op, FakeQuant) else [node])
            if is_supported:
                return f"batchconv does not quantize {get_display_name(op)}"
            return f"{self._target.name} has no {self._dtype} kernel for this node"
        if node in self._tested:
            return "the model tests for NaN or infinity, which integers cannot represent"
        if node in self._exact:
            return "the result becomes an index, a size or a decision"
        if self._observed_nodes and any(
            x.dtype == F32 and not x.is_constant and x not in self._observed_nodes for x in reals
        ):
            return "" if self._options.default_range else "no calibration sample reached this node"
        if self._observed_nodes and not all(self._ranges.required[x].is_finite for x in reals if not x.is_constant):
            return "an operand or result has values that are not finite"
        quantizes_constants = not op.shares_scale and not isinstance(node.op, WeightedOp)
        if quantizes_constants and not all(self._ranges.get_range(x).is_finite for x in reals if x.is_constant):
            return "a constant operand is not finite"
        if self._options.integers_only:
            return ""
        if self._target.requires_integers:
            return (
                "the values span too many orders of magnitude for a lookup table" if node in self._beyond_tables else ""
            )
        if self.has_wide_range(node):
            self._rounding_sensitive.add(node)
            return "the values span too many orders of magnitude"
        if not isinstance(node.op, WeightedOp | BatchMatMul | FakeQuant) and self._rounding_sensitive.intersection(
            node.inputs
        ):
            self._rounding_sensitive.add(node)
            return (
                "" if inherits_input_quantization(node) else "the node lies between a float operator and the next layer"
            )
        if (
            self._observed_nodes
            and self._options.output_type in (None, "float32")
            and self._is_only_moved_to_outputs(node)
        ):
            if op.fixed_output and not isinstance(op, L2Normalization):
                return "the result is a float output, which the integer kernel would round coarsely"
            if isinstance(op, Concat | Pack) and self._has_mixed_scales(node):
                return "the node concatenates values of very different magnitudes into an output"
        return ""

    def _exceeds_table(self, node: Node) -> bool:
        """Return whether `node` has operands in the first segments of an int16 table, where it is far from linear.

        The accuracy guard evaluates the exact function, so it would not see the interpolation error.
        """
        if node.op.name not in (RSQRT.name, LOG.name) or not is_real(node):
            return False
        low, high = self._ranges.get_range(node.inputs[0])
        return low * _MAX_TABLE_RANGE_RATIO < high

    def _is_only_moved_to_outputs(self, node: Node) -> bool:
        """Return whether only data movement ops lie between `node` and the graph's outputs."""
        pending = [node]
        while pending:
            if (last := pending.pop()) in self._uses.nested_outputs:
                return False
            users = [
                user
                for user in self._uses.users[last]
                if user.op.scale_constraint is not ScaleConstraint.NO_REAL_OUTPUT
            ]
            if any(user.op.scale_constraint is not ScaleConstraint.SELECTS_INPUT for user in users):
                return False
            pending += users
        return True

    def _has_mixed_scales(self, node: Node) -> bool:
        sizes = [size for x in node.inputs if (size := max(map(abs, self._ranges.get_range(x))))]
        return any(x in self.reasons for x in node.inputs) or max(sizes, default=0) > _MAX_MAGNITUDE_RATIO * min(
            sizes, default=0
        )


def _find_exact_arithmetic(uses: UseMap, integer_comparisons: Container[Node]) -> set[Node]:
    """Return the floats that depend on no weights and are later rounded or compared: sizes, indices and masks."""
    weight_dependent, exact = set[Node](), set[Node]()
    for node in uses.nodes:
        if not node.op.reads_shape_only and (
            get_weight_operands(node) or node.op.subgraphs or weight_dependent.intersection(node.inputs)
        ):
            weight_dependent.add(node)
    for node in reversed(uses.nodes):
        if is_real(node) and node not in weight_dependent:
            for user in uses.users[node]:
                is_discrete_use = (
                    user.op.discontinuous
                    and user.op.scale_constraint is not ScaleConstraint.NO_REAL_OUTPUT
                    and not isinstance(user.op, TopK | FakeQuant)
                    and user not in integer_comparisons
                )
                if is_discrete_use or user in exact:
                    exact.add(node)
    return exact


def _find_nonfinite_tests(uses: UseMap) -> set[Node]:
    """Each test for NaN or infinity, and the floats that reach one from the inputs or from the last weighted layer."""
    tested = set[Node]()
    for node in reversed(uses.nodes):
        is_tested = tested and is_real(node) and not tested.isdisjoint(uses.users[node])
        if is_nonfinite_test(node) or (is_tested and not get_weight_operands(node)):
            tested.add(node)
    return tested


def _find_variance_nodes(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes between a square and the root or logarithm of its sum, as in a normalization or a
    spectrogram.
    """
    variance_nodes = set[Node]()
    for node in nodes:
        steps, pending = [], get_activation_operands(node) if node.op.name in (RSQRT.name, SQRT.name, LOG.name) else []
        while len(pending) == 1 and (step := pending[0]).op.name in _VARIANCE_OPS:
            steps.append(step)
            pending = get_activation_operands(step)
        if (len(pending) == 2 and pending[0] is pending[1]) or (pending and pending[0].op.has_wide_range):
            variance_nodes.update(steps)
    return variance_nodes


class Int16Selection(NamedTuple):
    """The part of an int8 graph that computes in int16."""

    layers: Set[Node]
    promotable: Container[Node]  # the nodes and inputs that may follow their neighbours to int16


class Placement:
    """The integer nodes and each real tensor's parameters, for one selection of `layers`."""

    def __init__(
        self,
        uses: UseMap,
        ranges: Mapping[DType, Ranges],
        dtype: DType,
        context: Context,
        candidates: Container[Node],
        layers: Container[Node],
        input_parameters: Mapping[Node, QuantizationParameters | Node],
        int16: Int16Selection,
    ) -> None:
        self.integer = set[Node]()
        self.defaulted: dict[Node, None] = {}
        self.missing: dict[Node, None] = {}
        self._uses, self._ranges, self._dtype, self._options, self._input_parameters = (
            uses,
            ranges,
            dtype,
            context.options,
            input_parameters,
        )
        self._requires_integers = context.target.requires_integers
        self._select_integer_nodes(candidates, layers)
        self._int16_nodes = self._select_int16_nodes(int16) if int16.layers else set()
        self._quants: dict[tuple[Node, DType], QuantizationParameters] = {}
        self._constraint_sources = self._propagate_constraints()

    def _select_integer_nodes(self, candidates: Container[Node], layers: Container[Node]) -> None:
        uses, required_integer = self._uses, set[Node]()
        integer_outputs = self._options.output_type not in (None, "float32")
        for node in reversed(uses.nodes):
            if node in layers:
                required_integer.add(node)
            elif node in candidates and inherits_input_quantization(node) and is_real(node):
                is_float_output = node in uses.nested_outputs or (node in uses.outputs and not integer_outputs)
                if not is_float_output and required_integer.issuperset(uses.users[node]):
                    required_integer.add(node)
        integer_inputs = self._options.input_type not in (None, "float32")
        for node in uses.nodes:
            if node in candidates and inherits_input_quantization(node):
                (x,) = get_activation_operands(node)
                has_integer_operand = x in self.integer or (integer_inputs and not x.inputs)
                quantize_operand = node in required_integer or self._options.integers_only or self._requires_integers
                if has_integer_operand or (
                    quantize_operand and not isinstance(node.op, GetResult) and not node.op.reads_shape_only
                ):
                    self.integer.add(node)
            elif node in layers:
                self.integer.add(node)

    def _select_int16_nodes(self, int16: Int16Selection) -> set[Node]:
        """Return the int16 layers, and the nodes that move data from them or from a float or an input to them."""
        demanded, selected = set(int16.layers), set[Node]()
        for node in reversed(self._uses.nodes):
            is_adaptable = node not in self.integer or inherits_input_quantization(node)
            if is_adaptable and node in int16.promotable and not demanded.isdisjoint(self._uses.users[node]):
                demanded.add(node)
        for node in self._uses.nodes:
            is_selected = node in demanded
            if node in self.integer and inherits_input_quantization(node):
                (x,) = get_activation_operands(node)
                if x in self.integer:
                    is_selected = x in selected and node in int16.promotable
            if is_selected:
                selected.add(node)
        return selected

    def get_dtype(self, node: Node) -> DType:
        """Return the dtype in which `node` computes, or for a float node the one to which it is quantized."""
        return I16 if node in self._int16_nodes else self._dtype

    def _propagate_constraints(self) -> dict[Node, Node]:
        """Map each tensor to the node whose parameters all its users require, which avoids requantization."""
        constraint_sources: dict[Node, Node] = {}
        for node in reversed(self._uses.nodes):
            if node in self._ranges[self._dtype].required and not self._uses.is_graph_output(node):
                sources = {self._get_constraint_source(user, constraint_sources) for user in self._uses.users[node]}
                if len(sources) == 1 and (source := sources.pop()):
                    constraint_sources[node] = source
        return constraint_sources

    def _get_constraint_source(self, user: Node, constraint_sources: Mapping[Node, Node]) -> Node | None:
        if user not in self.integer:
            return None
        if isinstance(user.op, FakeQuant):
            return user
        if user.op.scale_constraint is ScaleConstraint.SELECTS_INPUT and not isinstance(user.op, TopK):
            return constraint_sources.get(user) or (None if inherits_input_quantization(user) else user)
        return None

    def get_quantization(self, node: Node, dtype: DType | None = None) -> QuantizationParameters:
        """Return the parameters of `node`, or for a float node those that it gets when quantized.

        With `dtype`, they are the parameters after conversion to it.
        """
        visited, dtype = [], self.get_dtype(node) if dtype is None else dtype
        while (key := (node, dtype)) not in self._quants:
            visited.append(key)
            if isinstance(resolved := self._resolve_quantization(node, dtype), Node):
                node = resolved
            else:
                self._quants[key] = resolved
        self._quants.update(dict.fromkeys(visited, self._quants[key]))
        return self._quants[key]

    def _resolve_quantization(self, node: Node, dtype: DType) -> QuantizationParameters | Node:
        op, ranges = node.op, self._ranges[dtype]
        if dtype == I16 != self.get_dtype(node) and (node in self.integer or node in self._input_parameters):
            return widen_to_int16(self.get_quantization(node))
        if node in self._input_parameters:
            return self._input_parameters[node]
        if isinstance(op, FakeQuant) and not op.per_channel:
            return get_qat_quantization(op, dtype) or compute_range_quantization(ranges.unclipped[node], dtype)
        if node in self.integer:
            if fixed := get_fixed_output_quantization(op, dtype):
                return fixed
            if inherits_input_quantization(node):
                return get_activation_operands(node)[0]
        if (source := self._constraint_sources.get(node)) and self.get_dtype(source) == dtype:
            return source
        if not (required_range := ranges.required[node]).is_finite:
            if self._options.default_range is None:
                self.missing[node] = None
                required_range = Range(-1, 1)
            else:
                self.defaulted[node] = None
                required_range = required_range.clamp_to(Range(*self._options.default_range)).clamp_to(
                    get_clamp_range(node)
                )
        return compute_range_quantization(required_range, dtype)

    def get_operand_quantization(self, node: Node, operand: Node) -> QuantizationParameters:
        """Return the parameters that the integer `node` requires of its run-time `operand`."""
        shares_scale = (node.op.shares_scale or isinstance(node.op, FakeQuant)) and is_real(node)
        operand_parameters = (
            self.get_quantization(operand, self.get_dtype(node))
            if operand in self.integer or not shares_scale
            else None
        )
        if operand_parameters and (
            not shares_scale or has_same_levels(operand_parameters, self.get_quantization(node))
        ):
            return operand_parameters
        # TOCO's concatenation rescales by itself, and its runtimes have no QUANTIZE.
        return (
            operand_parameters
            if operand_parameters and node.op.name == Concat.name and self._dtype.kind == "u"
            else self.get_quantization(node)
        )
