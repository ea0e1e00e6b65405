"""The entry point for one model: validate the request, run the pipeline, write, verify, and rename atomically."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchconv import readers
from batchconv._utils.garbage_collection import disable_gc
from batchconv._utils.logs import Logger
from batchconv.conversion.file_checks import C_SOURCE_SUFFIXES, check_output, create_modification_check, reject_uri
from batchconv.conversion.option_checks import check_target
from batchconv.conversion.outputs import write_output
from batchconv.file_errors import report_file_errors
from batchconv.options import Options
from batchconv.options.target import OutputFormat, RecurrentForm, TargetName
from batchconv.pipeline import run_pipeline
from batchconv.result import PassReport, Result, Signature
from batchconv.writers.atomic_write import write_atomically
from gpu_kernels import DeviceChoice

_logger = Logger(__name__)


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    input_shapes: Mapping[str, Sequence[int | None] | None] | None = None,
    signatures: Sequence[str] | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    rnn_states: Mapping[str, str] | None = None,
    tags: Sequence[str] | None = None,
    quantize: str | None = None,
    calibration: Any = None,
    input_type: str | None = None,
    output_type: str | None = None,
    per_channel: bool = True,
    keep_float: Sequence[str] | None = None,
    input_stats: Mapping[str, Sequence[float]] | None = None,
    default_range: Sequence[float] | None = None,
    accuracy_guard: bool = True,
    accuracy_floor: float = 20.0,
    integers_only: bool = False,
    block_size: int = 32,
    allow_custom_ops: bool = False,
    allow_flex_ops: bool = False,
    allow_float64_narrowing: bool = False,
    target: TargetName = "cpu",
    accelerator: str | None = None,
    target_runtime: str | None = None,
    recurrent: RecurrentForm = "auto",
    max_arena: int | None = None,
    match: str | os.PathLike[str] | None = None,
    output_format: OutputFormat = "tflite",
    dump_graphviz: str | os.PathLike[str] | None = None,
    labels: str | os.PathLike[str] | None = None,
    normalize: Sequence[float | Sequence[float]] | None = None,
    device: DeviceChoice = "auto",
    verify: bool = True,
    require_verified: bool = False,
    overwrite: bool = False,
    recorded: Any = None,
) -> Result:
    """Convert the model at `source` and write the result to `output`.

    Args:
        source: The path of a model file or directory. The format is detected from the content.
        output: The path of the file to write. An existing file is replaced atomically. With the suffix .cc, .cpp or
            .c, it holds the model as a C array, and a header with the suffix .h is written too.
        inputs: The tensors that become the model's inputs. Their producers are removed.
        outputs: The tensors that become the model's outputs.
        input_shapes: The dimensions of inputs by name, with None for an unknown dimension.
        signatures: The keys of the signatures to convert. The default is all of them.
        constants: Tensors to replace with constant values, by name.
        rnn_states: Maps each state tensor, which is initially zero, to the tensor that holds its next value.
        tags: The tags of the SavedModel's graph. The default is "serve".
        quantize: "float16", "dynamic" or "int4" for weights; "int8", "int16x8" or "uint8" for activations too.
        calibration: Representative inputs: the path of a directory or an .npz, .npy, CSV or TFRecord file, an array,
            or an iterable of mappings from name to array.
        input_type: The dtype of the model's float inputs: "float32", "int8", "uint8" or "int16".
        output_type: The dtype of the model's float outputs, with the same choices as `input_type`.
        per_channel: Whether weights have one scale per channel instead of one per tensor.
        keep_float: Node names, scopes or * patterns of the layers to leave unquantized.
        input_stats: (mean, std) by input name, where real = (quantized - mean) / std.
        default_range: The (min, max) of tensors that have no calibrated or trained range.
        accuracy_guard: Whether to measure the quantization error and keep sensitive layers in higher precision.
        accuracy_floor: The minimum signal-to-quantization-noise ratio of each output, in dB.
        integers_only: Whether to fail if any layer would compute in floats.
        block_size: The number of int4 weights that share a scale; a multiple of 32.
        allow_custom_ops: Whether to write ops that have no builtin as custom operators.
        allow_flex_ops: Whether to write TensorFlow ops that have no builtin as Flex operators.
        allow_float64_narrowing: Whether to compute float64 arithmetic in float32 even if that can lose precision.
        target: The processor that runs the output: "cpu", "gpu" (mobile GPUs), "micro" (TFLite Micro) or "ethos-u".
        accelerator: The NPU of `target="ethos-u"`, such as "ethos-u55-128". None selects "ethos-u85-256".
        target_runtime: The oldest TFLite release that must run the output, such as "2.13".
        recurrent: The form of recurrent layers: "unrolled", "loop", "fused", or "auto" to suit the target.
        max_arena: The limit in bytes on the arena of target="micro". Convolutions are tiled until the arena fits.
        match: A .tflite file whose input and output names and order the output must have.
        output_format: "tflite", "graphviz" or "graphdef".
        dump_graphviz: A directory that receives a Graphviz file after each major pass.
        labels: A text file with one class name per line, to store in the metadata that MediaPipe Tasks reads.
        normalize: (mean, std), where input = (pixel - mean) / std, for calibration images and the metadata. Each is
            a number, or a list with one for each channel.
        device: The backend of large array computations: "auto", "cpu" or "cuda".
        verify: Whether to run the output in LiteRT and compare it with the source.
        require_verified: Whether to fail if the output loads but its results cannot be compared.
        overwrite: Whether `output` may be the `match` file.
        recorded: The path of an .npz file of inputs and expected outputs, by name, to verify against.

    Returns:
        The output's signatures, size and operator counts, with the verification and quantization reports.

    Raises:
        ConversionError: An option is invalid, or reading, converting, writing or verifying failed. Its `problems`
            list every diagnostic. An existing `output` is left unchanged.
    """
    # The parameters are the only locals here. A test compares them with the fields of `Options`.
    options = Options(**{name: value for name, value in locals().items() if name not in ("source", "output")})
    return convert_with_options(Path(source), Path(output), options)


def convert_with_options(source: Path, output: Path, options: Options) -> Result:
    with report_file_errors(source), disable_gc(), np.errstate(all="ignore"):
        reject_uri(source)
        reject_uri(output)
        return _convert_source(readers.identify(source), output, options)


def _convert_source(source: readers.Source, output: Path, options: Options) -> Result:
    start = time.perf_counter()
    check_unchanged = create_modification_check(source)
    check_output(output, source, options)
    check_target(options)
    if is_c_source := output.suffix.lower() in C_SOURCE_SUFFIXES:
        from batchconv.conversion import c_output

        c_output.check_c_output(output, source, options)
    if options.verify and options.output_format == "tflite":
        from batchconv.verify import start_runtime

        start_runtime()
    state = run_pipeline(source, options)
    with report_file_errors(output), write_atomically(output) as temporary_path:
        with _logger.log_duration("write and verify"):
            written = write_output(state, temporary_path)
        check_unchanged()
        size = temporary_path.stat().st_size
        if is_c_source:
            c_output.rewrite_as_c_source(state, written, temporary_path, output)
    remarks, device, work = state.context.remarks, state.context.device, dict[str, dict[str, int]]()
    for (job, backend), count in sorted(device.counts.items()):
        work.setdefault(job, {})[backend] = count
    if device.gpu_failure:
        remarks.warn(f"The GPU failed, so the computation fell back to NumPy: {device.gpu_failure}")
    return Result(
        output=str(output),
        kind=source.kind.value,
        bytes=size,
        seconds=time.perf_counter() - start,
        signatures={key: Signature.from_graph(graph) for key, graph in state.matched.signatures.items()},
        operators=written.operators,
        verification=written.verification,
        backend="cupy" if any("cupy" in counts for counts in work.values()) else "numpy",
        work=work,
        passes=PassReport.from_remarks(remarks),
        warnings=list(remarks.warnings),
        min_runtime=written.min_runtime,
        quantization=state.quantization,
        side_files=list(remarks.side_files),
        target=written.target,
    )
