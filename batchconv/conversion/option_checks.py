"""Validation of `target`, `target_runtime` and of the options that depend on `output_format`."""

from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem
from batchconv.options import Options
from batchconv.options.quantization import QuantizationOptions
from batchconv.targets import load_target, resolve_target

_INAPPLICABLE_OPTIONS = {
    "tflite": [],
    "graphviz": ["max_arena", "recorded", "labels"],
    "graphdef": ["recorded", "target_runtime", "match", "labels", "normalize"],
}


def check_target(options: Options) -> None:
    problems = []
    try:
        resolve_target(options)
    except DiagnosticError as error:
        problems.append(error.to_problem(Origin("target_runtime", "option")))
    for name, reasons in load_target(options.target).rejected_options.items():
        if (reason := reasons.get(value := getattr(options, name))) is not None:
            message = f"{name}={value!r} conflicts with target={options.target!r}: {reason}"
            problems.append(Problem(Origin(name, "option"), message))
    if options.accelerator is not None and options.target != "ethos-u":
        message = f"accelerator={options.accelerator!r} requires target='ethos-u'; got target={options.target!r}"
        problems.append(Problem(Origin("accelerator", "option"), message))
    if options.max_arena is not None and not load_target(options.target).has_arena:
        message = f"max_arena={options.max_arena} conflicts with target={options.target!r}, which has no planned arena"
        problems.append(Problem(Origin("max_arena", "option"), message, "Pass --target micro, or omit --max-arena."))
    elif options.max_arena is not None and options.max_arena <= 0:
        problems.append(Problem(Origin("max_arena", "option"), f"max_arena must be positive; got {options.max_arena}"))
    if options.output_format == "graphdef" and options.target != "cpu":
        problems.append(
            Problem(Origin("target", "option"), f"target={options.target!r} does not apply to graphdef output")
        )
    for name in _INAPPLICABLE_OPTIONS[options.output_format]:
        if getattr(options, name) is not None:
            problems.append(Problem(Origin(name, "option"), f"{name} does not apply to {options.output_format} output"))
    if options.output_format == "graphdef" and options.has_overrides(QuantizationOptions):
        problems.append(Problem(Origin("quantize", "option"), "a GraphDef cannot hold a quantized model"))
    if options.output_format == "graphviz" and options.normalize is not None and options.calibration is None:
        problems.append(
            Problem(Origin("normalize", "option"), "normalize applies to graphviz output only with calibration")
        )
    if options.require_verified and (not options.verify or options.output_format != "tflite"):
        conflict = f"output_format={options.output_format!r} cannot be run" if options.verify else "verify is False"
        problems.append(Problem(Origin("require_verified", "option"), f"no output can be verified, since {conflict}"))
    if problems:
        raise ConversionError(problems)
