"""Options that allow non-builtin operators, or lower precision than the source's."""

from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.options.field import option


@fast_dataclass(kw_only=True)
class OperatorOptions:
    allow_custom_ops: bool = option(
        False, "Write ops that have no builtin as custom operators, whose kernels your application registers."
    )
    allow_flex_ops: bool = option(
        False, "Write TensorFlow ops that have no builtin as Flex operators, which need the Flex delegate."
    )
    allow_float64_narrowing: bool = option(
        False, "Compute float64 arithmetic in float32, even where that can lose more than the rounding of the result."
    )
