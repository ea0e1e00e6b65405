"""Ops that draw random numbers. `execute` follows the distribution, but not the runtime's sequence."""

from batchconv.ir import ContextualOp, DType, EvaluationContext, Node, TensorType, frozen_op
from batchconv.ir.options_table import OptionsTable
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F32, I32, I64
from batchconv.ops.common import as_length, require_dtype, require_rank, to_ints
from gpu_kernels import Array

_UNIFORM_STEPS = 1 << 23
MAX_UNIFORM = 1 - 1 / _UNIFORM_STEPS  # so that adding 1 in float32 never gives 2


@frozen_op
class Random(ContextualOp):
    seed: int = 0  # with both zero, each run differs
    seed2: int = 0
    pure = False
    random = True
    options_table = OptionsTable("RandomOptions", seed="seed", seed2="seed2")

    def infer(self, shape: Node, *_: Node) -> TensorType:
        require_dtype(shape, [I32], "shape")
        require_rank(shape, 1, "shape")
        return TensorType(F32, tuple(map(as_length, shape.get_elements("shape"))))


@frozen_op
class RandomUniform(Random):
    name = "RANDOM_UNIFORM"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def execute(self, context: EvaluationContext, shape: Array) -> Array:
        return context.generator.integers(0, _UNIFORM_STEPS, to_ints(shape)) / _UNIFORM_STEPS


@frozen_op
class RandomNormal(Random):
    name = "RANDOM_STANDARD_NORMAL"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def execute(self, context: EvaluationContext, shape: Array) -> Array:
        return context.generator.standard_normal(to_ints(shape))


@frozen_op
class Multinomial(Random):
    dtype: DType = I64
    name = "MULTINOMIAL"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def infer(self, logits: Node, *others: Node) -> TensorType:
        (count,) = others
        require_rank(logits, 2, "logits")
        require_dtype(count, [I32], "number of samples")
        return TensorType(self.dtype, (logits.shape[0], as_length(count.get_elements("number of samples")[0])))

    def execute(self, context: EvaluationContext, logits: Array, count: Array) -> Array:
        noise = context.generator.gumbel(size=(logits.shape[0], count.item(), logits.shape[1]))
        return (logits[:, None] + context.xp.asarray(noise)).argmax(-1)
