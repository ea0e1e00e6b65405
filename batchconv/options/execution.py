"""Options that control the execution and verification of a conversion."""

from typing import Any, get_args

from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.options.field import option
from gpu_kernels import DeviceChoice


@fast_dataclass(kw_only=True)
class ExecutionOptions:
    device: DeviceChoice = option("auto", "where large folds and checks run", choices=get_args(DeviceChoice))
    verify: bool = option(True, "skip running the result in LiteRT against the source")
    require_verified: bool = option(False, "fail if the result loads but its outputs cannot be compared")
    overwrite: bool = option(False, "replace the --match file, or files in OUT that `batchconv run` did not write")
    recorded: Any = option(None, "an .npz of inputs and expected outputs, by name, to verify against", metavar="IO.npz")
