"""Folding the mask of a dropout with rate 0, which does not depend on the random values."""

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.elementwise import ADD, FLOOR, GREATER, GREATER_EQUAL, LESS, LESS_EQUAL, MUL, SUB
from batchconv.ops.random import MAX_UNIFORM, RandomUniform
from batchconv.passes.rewriter import rewrite_rule

_STEP_FUNCTIONS = (FLOOR, GREATER, GREATER_EQUAL, LESS, LESS_EQUAL)
_MONOTONIC = (ADD, SUB, MUL, *_STEP_FUNCTIONS)
_MAX_CHAIN_LENGTH = 6


@rewrite_rule(*_STEP_FUNCTIONS)
def fold_constant_dropout_mask(b: Builder, node: Node) -> Node | None:
    """A monotonic function of a uniform random value is constant if it is equal at both endpoints of the range."""
    chain, source = list[Node](), node
    while not isinstance(source.op, RandomUniform):
        varying = [x for x in source.inputs if x.rank or not x.is_constant]
        if source.op not in _MONOTONIC or len(varying) != 1 or len(chain) == _MAX_CHAIN_LENGTH:
            return None
        chain.append(source)
        (source,) = varying
    endpoints = np.array([0, MAX_UNIFORM], F32)
    for step in reversed(chain):
        endpoints = step.op.evaluate(np, *(x.value if x.is_constant else endpoints for x in step.inputs))
    return b.full(source.inputs[0], endpoints[0], node.dtype) if endpoints[0] == endpoints[1] else None
