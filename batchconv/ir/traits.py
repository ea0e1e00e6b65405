"""The types of the traits that tell the quantizer how to treat an op."""

import math
from enum import Enum, auto
from typing import NamedTuple


class ScaleConstraint(Enum):
    """How the quantization parameters of an op's result relate to those of its operands."""

    UNQUANTIZED = auto()  # the quantizer leaves the op in floats, even where a target has an integer kernel
    INDEPENDENT = auto()  # the kernel rescales, so each tensor has its own parameters
    SAME_AS_INPUT = auto()  # operands and results share their parameters
    SELECTS_INPUT = auto()  # as SAME_AS_INPUT, and clipping the operands is equivalent to clipping the result
    FIXED_OUTPUT = auto()  # the result's parameters are `Op.fixed_output`
    NO_REAL_OUTPUT = auto()  # operands may have any parameters, and the result is an index or a shape
    TRAINED = auto()  # the op's fields hold the parameters from quantization-aware training


class FixedOutput(NamedTuple):
    """The int8 parameters that the quantization specification prescribes for a result."""

    scale: float
    zero_point: int


class Saturation(NamedTuple):
    """Outside [`low`, `high`], a function approaches a constant as exp(-`decay_rate` * distance)."""

    low: float
    high: float = math.inf
    decay_rate: float = math.inf

    def get_bounds(self, log_precision: float) -> tuple[float, float]:
        """Return the arguments beyond which the result changes by less than exp(-`log_precision`)."""
        margin = log_precision / self.decay_rate
        return self.low - margin, self.high + margin
