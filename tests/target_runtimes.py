"""Runs files on TFLite Micro, Vela and the GPU accelerator. Each function skips the test if the runtime is missing."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import batchconv
from batchconv.verify import target_process


def run_on_target(target, path, feeds=None, npu="ethos-u85-256"):
    """Return the `TargetRun` of one call with `feeds`, by input name, or of only loading the file."""
    interpreter = Interpreter(model_path=str(path))
    runner = interpreter.get_signature_runner(next(iter(interpreter.get_signature_list())))

    def sort_by_position(details_by_name, file_details):
        indices = [details["index"] for details in file_details]
        return dict(sorted(details_by_name.items(), key=lambda item: indices.index(item[1]["index"])))

    inputs = sort_by_position(runner.get_input_details(), interpreter.get_input_details())
    outputs = sort_by_position(runner.get_output_details(), interpreter.get_output_details())
    output_types = {name: (tuple(details["shape"]), np.dtype(details["dtype"])) for name, details in outputs.items()}
    calls = [] if feeds is None else [{name: feeds[name] for name in inputs}]
    try:
        run = target_process.run_on_target(target, Path(path), calls, output_types, npu)
    except target_process.RuntimeUnavailableError as error:
        pytest.skip(str(error))
    run.outputs = [{name: x.reshape(output_types[name][0]) for name, x in arrays.items()} for arrays in run.outputs]
    return run


def convert_on_target(source, output, target, **options):
    """Return the `Result` of a conversion that the runtime of `target` has verified."""
    result = batchconv.convert(source, output, target=target, **options)
    if result.target.runtime is None:
        pytest.skip(result.target.note)
    return result
