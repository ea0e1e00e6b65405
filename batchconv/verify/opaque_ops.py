"""Evaluating the operators of a .tflite source that only LiteRT implements."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.interpreter import OpaqueOpRunner
from batchconv.ir import GetResult, Graph, Model, Node, Op
from batchconv.ir.quantized_arrays import dequantize_array, quantize_array
from batchconv.ir.types import RESULTS
from batchconv.ops.lstm import InitialState
from batchconv.ops.opaque import Opaque, VariableTensor
from batchconv.verify import litert_process
from batchconv.verify.limits import VerificationTimeoutError
from batchconv.verify.litert_process import RuntimeFailure
from batchconv.verify.litert_worker import Request
from gpu_kernels import ArrayModule


def create_litert_op_runner(model: Model, write: Callable[[Model], Path]) -> OpaqueOpRunner:
    """Return a runner that has LiteRT evaluate each opaque op of `model` as a separate file, with initial state."""
    nodes = {node.op: node for node in model.walk() if isinstance(node.op, Opaque)}
    files: dict[Opaque, tuple[Path, Mapping[str, int]]] = {}

    def run_op(op: Op, xp: ArrayModule, arrays: Sequence[Any]) -> list[Any]:
        assert isinstance(op, Opaque)
        node = nodes[op]
        if op not in files:
            graph, operand_indices = _extract_single_op_graph(node, op)
            files[op] = write(Model({"op": graph})), operand_indices
        path, operand_indices = files[op]
        on_host = {name: arrays[index] if xp is np else arrays[index].get() for name, index in operand_indices.items()}
        feeds = {
            name: np.asarray(quantize_array(np, x, node.inputs[operand_indices[name]].type))
            for name, x in on_host.items()
        }
        try:
            (results,) = litert_process.run_request(Request(str(path), "op", [feeds], xnnpack=False))
        except (RuntimeFailure, VerificationTimeoutError) as error:
            raise DiagnosticError(f"LiteRT cannot run this operator to calibrate its users: {error}") from error
        return [
            xp.asarray(dequantize_array(np, results[f"y{index}"], type)) for index, type in enumerate(op.type.results)
        ]

    return run_op


def _extract_single_op_graph(node: Node, op: Opaque) -> tuple[Graph, Mapping[str, int]]:
    """Return a graph of only `node`, and the operand index of each of that graph's inputs."""
    b, operands = Builder(), list(node.inputs[: op.arity])
    if not op.type.results or any(type.dtype.names for type in op.type.results):
        raise DiagnosticError(
            "the operator has state that calibration cannot track", "Quantize only the weights: --quantize dynamic."
        )
    operand_indices = {
        f"x{index}": index
        for index, x in enumerate(operands)
        if not x.is_constant and x.dtype is not RESULTS and not isinstance(x.op, VariableTensor | InitialState)
    }
    for index in operand_indices.values():
        operands[index] = b.input(operands[index].type)
    op_node = b.create_node(op, operands, op.type)
    outputs = {
        f"y{index}": b.create_node(GetResult(index), [op_node], type) for index, type in enumerate(op.type.results)
    }
    return Graph({name: operands[index] for name, index in operand_indices.items()}, outputs), operand_indices
