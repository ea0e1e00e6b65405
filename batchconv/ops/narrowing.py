"""Casts that record where a value is computed in float32 although the source computes it in another float dtype."""

from batchconv.ir import frozen_op
from batchconv.ops.elementwise import Cast


@frozen_op
class Restore(Cast):
    """Casts a result computed in float32 to its source dtype. The next op reads the float32 operand instead."""

    decodable = False


@frozen_op
class Narrow(Cast):
    """A cast to float32 that a reader adds where the source computes in float64. The analysis reports it."""

    decodable = False
