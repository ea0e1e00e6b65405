"""Options that adapt the output to the runtimes and applications that load it."""

import os
from typing import Literal, get_args

from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.options.field import option

RecurrentForm = Literal["auto", "unrolled", "loop", "fused"]
OutputFormat = Literal["tflite", "graphviz", "graphdef"]
TargetName = Literal["cpu", "gpu", "micro", "ethos-u"]
# Vela's names: the NPU and its multiply-accumulate units.
ACCELERATORS = (
    *(f"ethos-u55-{size}" for size in (32, 64, 128, 256)),
    *(f"ethos-u65-{size}" for size in (256, 512)),
    *(f"ethos-u85-{size}" for size in (128, 256, 512, 1024, 2048)),
)
DEFAULT_ACCELERATOR = "ethos-u85-256"


@fast_dataclass(kw_only=True)
class TargetOptions:
    target: TargetName = option("cpu", "the processor that runs the output", choices=get_args(TargetName))
    accelerator: str | None = option(
        None, f"the NPU of --target ethos-u; {DEFAULT_ACCELERATOR} unless given", choices=ACCELERATORS
    )
    target_runtime: str | None = option(None, "use only what this TFLite release can run", metavar="2.13")
    recurrent: RecurrentForm = option(
        "auto", "the form of recurrent layers; auto suits the target", choices=get_args(RecurrentForm)
    )
    max_arena: int | None = option(
        None, "tile convolutions until TFLite Micro's arena fits in this size", metavar="BYTES", parse=int
    )
    match: str | os.PathLike[str] | None = option(
        None, "take the order and names of inputs and outputs from this deployed file", metavar="OLD.tflite"
    )
    output_format: OutputFormat = option(
        "tflite", "write a TFLite file, a Graphviz file or a frozen GraphDef", choices=get_args(OutputFormat)
    )
    dump_graphviz: str | os.PathLike[str] | None = option(
        None, "write a Graphviz file into this directory after each pass", metavar="DIRECTORY"
    )
