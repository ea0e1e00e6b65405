"""Removes unused operands and results of WHILE and IF. A rewrite rule cannot, because it has no access to users."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from batchconv.builder.array_builder import Builder
from batchconv.builder.outlining import create_subgraph
from batchconv.ir import GetResult, Graph, Node, Op, TensorType
from batchconv.ops.control import If, While


class _PrunedOp(NamedTuple):
    op: Op
    operands: list[int]  # the indices of the live operands
    results: list[int]


def eliminate_dead_arguments(b: Builder, graph: Graph) -> Graph:
    if not any(isinstance(node.op, If | While) for node in graph):
        return graph
    live = {*graph.inputs.values(), *graph.outputs.values(), *graph.effects, *graph.setup}
    used_results: defaultdict[Node, set[int]] = defaultdict(set)
    pruned_ops: dict[Node, _PrunedOp] = {}
    for node in filter(live.__contains__, reversed(list(graph))):
        if isinstance(op := node.op, If | While):
            pruned_ops[node] = (
                _prune_if(b, op, used_results[node]) if isinstance(op, If) else _prune_while(b, op, used_results[node])
            )
            live.update(node.inputs[index] for index in pruned_ops[node].operands)
        else:
            live.update(node.inputs)
            if isinstance(op, GetResult):
                used_results[node.inputs[0]].add(op.index)
    node_map: dict[Node, Node] = {}
    for node in filter(live.__contains__, graph):
        op, operands, type = node.op, list(node.inputs), node.type
        if node in pruned_ops:
            op, indices, results = pruned_ops[node]
            operands = [operands[index] for index in indices]
            type = TensorType.from_results(*(type.results[index] for index in results))
        elif isinstance(op, GetResult) and operands[0] in pruned_ops:
            op = GetResult(pruned_ops[operands[0]].results.index(op.index))
        inputs = tuple(node_map[x] for x in operands)
        node_map[node] = node
        if op is not node.op or inputs != node.inputs:
            b.origin = node.origin
            node_map[node] = b.create_node(op, inputs, type)
            node_map[node].symbolic_value = node.symbolic_value
    return graph.remap(node_map)


def _prune_if(b: Builder, op: If, used: Collection[int]) -> _PrunedOp:
    results = sorted(used)
    branches = [_select_outputs(b, branch, results) for branch in op.subgraphs]
    operands = sorted(_find_live_inputs(branches[0]) | _find_live_inputs(branches[1]))
    pruned_op = If(*(_select_inputs(branch, operands) for branch in branches))
    return _PrunedOp(pruned_op, [0, *(index + 1 for index in operands)], results)


def _prune_while(b: Builder, op: While, used: Collection[int]) -> _PrunedOp:
    condition = eliminate_dead_arguments(b, op.condition)
    live_indices = _find_live_inputs(condition).union(used)
    while (
        not (live_inputs := _find_live_inputs(body := _select_outputs(b, op.body, sorted(live_indices))))
        <= live_indices
    ):
        live_indices |= live_inputs
    indices = sorted(live_indices)
    return _PrunedOp(While(_select_inputs(condition, indices), _select_inputs(body, indices)), indices, indices)


def _select_outputs(b: Builder, graph: Graph, indices: list[int]) -> Graph:
    outputs = list(graph.outputs.values())
    return eliminate_dead_arguments(b, create_subgraph(graph.inputs.values(), [outputs[index] for index in indices]))


def _select_inputs(graph: Graph, indices: list[int]) -> Graph:
    inputs = list(graph.inputs.items())
    return replace(graph, inputs=dict(inputs[index] for index in indices))


def _find_live_inputs(graph: Graph) -> set[int]:
    return {index for index, node in enumerate(graph.inputs.values()) if graph.use_counts[node]}
