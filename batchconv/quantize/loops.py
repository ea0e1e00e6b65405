"""Selecting the loop values that stay quantized between iterations."""

from collections.abc import Container

from batchconv.builder import Context
from batchconv.ir import DType, GetResult, Graph, Node, QuantizationParameters
from batchconv.ir.types import F32
from batchconv.ops.control import While
from batchconv.ops.indexing import DynamicUpdateSlice
from batchconv.quantize.constraints import get_fixed_output_quantization
from batchconv.quantize.graphs import UseMap, get_activation_operands, is_real
from batchconv.quantize.parameters import Range, compute_range_quantization
from batchconv.quantize.placement import inherits_input_quantization
from batchconv.quantize.ranges import Ranges


class IntegerLoops:
    """The quantized values of each WHILE, for one selection of integer `layers`.

    A value is quantized only if the body computes or reads it in integers anyway, so a layer that the accuracy guard
    keeps in floats also keeps its state in floats.
    """

    def __init__(
        self,
        context: Context,
        uses: UseMap,
        ranges: Ranges,
        dtype: DType,
        candidates: Container[Node],
        layers: Container[Node],
    ) -> None:
        # The subgraph inputs, sequence updates and loop results that are quantized, and the loops without floats.
        self.nodes = set[Node]()
        # Parameters, or the node whose parameters apply.
        self.parameters: dict[Node, QuantizationParameters | Node] = {}
        self._uses, self._ranges, self._dtype = uses, ranges, dtype
        self._candidates, self._layers = candidates, layers
        # By default, the CPU target keeps loop values in floats.
        is_enabled = context.recurrent_form is not None or context.options.integers_only
        for node in uses.nodes if is_enabled else ():
            if isinstance(node.op, While):
                indices = [index for index, x in enumerate(node.inputs) if is_real(x)]
                if all([self._select_value(node, index) for index in indices]):
                    self.nodes.add(node)

    def _select_value(self, loop: Node, index: int) -> bool:
        """Quantize the value at `index` of `loop` if possible, and return whether it is quantized."""
        condition, body = loop.op.subgraphs
        condition_input, x = _get_input(condition, index), _get_input(body, index)
        initial, y = loop.inputs[index], list(body.outputs.values())[index]
        if x.dtype != F32 or condition.use_counts[condition_input]:
            return False
        is_sequence = isinstance(y.op, DynamicUpdateSlice) and y.inputs[0] is x
        if not (self._is_read_as_integer(x) if y is x else self._is_integer(y.inputs[1] if is_sequence else y)):
            return False
        parameters: QuantizationParameters | Node
        if y is x and not initial.is_constant:
            parameters = initial
        elif is_sequence and body.use_counts[x] == 1 and self._ranges.get_range(initial) == (0, 0):
            parameters = y.inputs[1]
        elif (value_range := Range.from_union([self._get_range(initial), self._get_range(y)])).is_finite:
            parameters = compute_range_quantization(value_range, self._dtype)
            if y is not x and not get_fixed_output_quantization(y.op, self._dtype):
                self.parameters.setdefault(y, parameters)
        else:
            return False
        results = [user for user in self._uses.users[loop] if user.op == GetResult(index)]
        nodes = [condition_input, x, *results, *[y] * is_sequence]
        self.nodes.update(nodes)
        self.parameters.update(dict.fromkeys(nodes, parameters))
        return True

    def _get_range(self, node: Node) -> Range:
        return self._ranges.required.get(node) or self._ranges.get_range(node)

    def _is_integer(self, node: Node) -> bool:
        while node in self._candidates and inherits_input_quantization(node):
            (node,) = get_activation_operands(node)
        return node in self._layers

    def _is_read_as_integer(self, node: Node) -> bool:
        return all(
            user in self._layers
            or (user in self._candidates and inherits_input_quantization(user) and self._is_read_as_integer(user))
            for user in self._uses.users[node]
        )


def _get_input(graph: Graph, index: int) -> Node:
    return list(graph.inputs.values())[index]
