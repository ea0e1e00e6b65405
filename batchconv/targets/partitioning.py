"""Predicting how a runtime splits a graph between the accelerator and the CPU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchconv.ir import Node


class Partitioning(NamedTuple):
    cpu_reasons: dict[Node, str]  # for each operator on the CPU, in execution order
    partition_count: int  # on the accelerator


def partition_operators(
    operators: Sequence[Node], get_fallback_reason: Callable[[Node], str | None], delegates_one_partition: bool
) -> Partitioning:
    """Partition the `operators` of one subgraph, which are in execution order, as TFLite does.

    Partitions alternate between the processors, starting with that of the first operator, and each operator joins the
    earliest partition of its processor that does not precede its operands.
    """
    reasons = {node: get_fallback_reason(node) for node in operators}
    indices, partitions = dict[Node, int](), dict[int, list[Node]]()
    last_effect_index = 0  # operators with side effects keep their order
    for node in operators:
        has_effect = not (node.op.pure or node.op.random) or bool(node.op.subgraphs)
        index = max([last_effect_index * has_effect, *(indices.get(x.producer, 0) for x in node.inputs)])
        parity = (reasons[node] is None) != (reasons[operators[0]] is None)
        indices[node] = index = index + (index + parity) % 2
        if has_effect:
            last_effect_index = index
        if reasons[node] is None:
            partitions.setdefault(index, []).append(node)
    if delegates_one_partition and partitions:
        largest_index = max(sorted(partitions), key=lambda index: len(partitions[index]))
        for index in partitions.keys() - {largest_index}:
            reasons |= dict.fromkeys(partitions.pop(index), "only the largest partition of a subgraph is delegated")
    return Partitioning({node: reason for node, reason in reasons.items() if reason is not None}, len(partitions))
