"""Convert a corpus for an old runtime, and check every file in that runtime.

    python3.9 -m venv OLD && OLD/bin/pip install 'tflite-runtime==2.13.*' 'numpy<2'
    python benchmarks/old_runtime.py CORPUS --python OLD/bin/python [--only 'mobilenet*'] [--quantize dynamic]

CORPUS is a directory of cases, each a directory with `case.json`, the model and `io.npz`. The target is the release
installed for --python. Each file runs there with and without XNNPACK and is compared with the recorded outputs, or,
when quantized, with the same file's outputs in the current LiteRT. The reference for a .tflite source is that source
in the old runtime. The exit status is 1 if any file mismatches or does not run.
"""

import argparse
import collections
import json
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

QUANTIZED_TOLERANCE = 0.1
TIMEOUT_SECONDS = 600


def load_case(case_directory):
    case = json.loads((case_directory / "case.json").read_text())
    with np.load(case_directory / "io.npz") as arrays:
        feeds = [arrays[f"in{i}"] for i in range(len(case["inputs"]))]
        return case, feeds, [arrays[f"out{i}"] for i in range(len(case["outputs"]))]


def run_model(module, path, case, feeds, xnnpack):
    resolvers = module.OpResolverType
    resolver = resolvers.AUTO if xnnpack else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = module.Interpreter(model_path=str(path), experimental_op_resolver_type=resolver)
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    if case["kind"] == "saved_model":  # its tensors are sorted by name
        feeds = [feed for _, feed in sorted(zip(case["inputs"], feeds), key=lambda pair: pair[0])]
    for details, feed in zip(inputs, feeds):
        interpreter.resize_tensor_input(details["index"], feed.shape)
    interpreter.allocate_tensors()
    for details, feed in zip(inputs, feeds):
        interpreter.set_tensor(details["index"], feed)
    interpreter.invoke()
    results = [
        np.empty(details["shape"], details["dtype"])
        if 0 in details["shape"]
        else interpreter.get_tensor(details["index"])
        for details in interpreter.get_output_details()
    ]
    if case["kind"] == "saved_model":
        output_indices = interpreter._get_full_signature_list()[case["signature"]]["outputs"]
        by_index = {details["index"]: result for details, result in zip(outputs, results)}
        return [by_index[output_indices[name]] for name in case["outputs"]]
    return results


def describe_mismatch(actual, expected, tolerance, quantized):
    if actual.shape != expected.shape:
        return f"shape {actual.shape} instead of {expected.shape}"
    if expected.dtype.kind in "OS":
        return None if np.array_equal(actual.astype("S"), expected.astype("S")) else "strings differ"
    if expected.dtype.kind not in "fc":
        mismatch_fraction = float(np.mean(actual != expected)) if expected.size else 0
        return (
            f"{mismatch_fraction:.1%} of the values differ"
            if mismatch_fraction > (QUANTIZED_TOLERANCE if quantized else tolerance)
            else None
        )
    if quantized:
        ratio = np.linalg.norm(np.nan_to_num(actual - expected)) / max(np.linalg.norm(np.nan_to_num(expected)), 1e-2)
        return f"relative error {ratio:.0%} exceeds {QUANTIZED_TOLERANCE:.0%}" if ratio > QUANTIZED_TOLERANCE else None
    scale = max(float(np.abs(expected[np.isfinite(expected)]).max(initial=0)), 1e-2)
    bound = scale * max(tolerance, 4 * float(np.finfo(expected.dtype).eps))
    return (
        None
        if np.allclose(actual, expected, 0, bound, equal_nan=True)
        else f"maximum absolute error {np.abs(actual - expected).max():.3g}"
    )


def check_in_old_runtime(case_directory, path, reference=None):
    """Run under the old Python, in a separate process, since an unsupported file can abort the runtime."""
    from tflite_runtime import interpreter

    case, feeds, expected_outputs = load_case(Path(case_directory))
    if reference:
        with np.load(reference) as arrays:
            expected_outputs = [arrays[name] for name in arrays.files]
    elif case["kind"] == "tflite":  # the rounding of integer kernels differs between releases
        expected_outputs = run_model(interpreter, Path(case_directory) / case["model"], case, feeds, xnnpack=False)
    for xnnpack in (False, True):
        results = run_model(interpreter, path, case, feeds, xnnpack)
        if xnnpack and ("uint8" in case.get("tags", ()) or reference):
            continue  # XNNPACK rounds integers differently, so its outputs are not compared
        for name, actual, expected in zip(case["outputs"], results, expected_outputs):
            reason = describe_mismatch(actual, expected, case.get("tolerance", 2e-4), bool(reference))
            if reason:
                print(f"{name}: {reason}")
                return 3
    return 0


def evaluate_case(case_directory, scratch_directory, args, target):
    from ai_edge_litert import interpreter

    import batchconv

    case, feeds, _ = load_case(case_directory)
    path, options = scratch_directory / "model.tflite", {"quantize": args.quantize}
    if case["kind"] in ("graphdef", "checkpoint"):
        options.update(inputs=case["inputs"], outputs=case["outputs"])
        if not case.get("keep_shapes"):
            options["input_shapes"] = {name: feed.shape for name, feed in zip(case["inputs"], feeds)}
    elif case["kind"] == "saved_model":
        options["signatures"] = [case["signature"]]
    if args.quantize == "int8":
        options.update(calibration=[dict(zip(case["inputs"], feeds))], accuracy_guard=False)
    try:
        batchconv.convert(case_directory / case["model"], path, verify=False, target_runtime=target, **options)
    except batchconv.ConversionError as error:
        return ("rejected for the target" if "--target-runtime" in str(error) else "rejected"), str(error)
    command = [args.python, __file__, "--check", case_directory, path]
    if args.quantize:
        command.append(scratch_directory / "reference.npz")
        results = run_model(interpreter, path, case, feeds, xnnpack=False)
        np.savez(command[-1], *(x.astype("S") if x.dtype.hasobject else x for x in results))
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    status = {0: "right", 3: "wrong"}.get(process.returncode, "unrunnable")
    return status, process.stdout or process.stderr or f"exit status {process.returncode}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--python", required=True, help="a Python that has tflite-runtime")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("--quantize", choices=["float16", "dynamic", "int8"])
    args = parser.parse_args()
    version_command = [args.python, "-c", "import tflite_runtime; print(tflite_runtime.__version__)"]
    target, counts = subprocess.check_output(version_command, text=True).strip(), collections.Counter()
    with tempfile.TemporaryDirectory() as scratch_directory:
        for case_directory in sorted(path.parent for path in args.corpus.glob("*/case.json")):
            if any(fnmatch(case_directory.name, glob) for glob in args.only):
                status, detail = evaluate_case(case_directory, Path(scratch_directory), args, target)
                counts[status] += 1
                if status != "right":
                    print(f"{case_directory.name}: {status}: {' '.join(detail.split())[-200:]}", flush=True)
    print(f"tflite-runtime {target}:", ", ".join(f"{count} {status}" for status, count in counts.most_common()))
    return int(bool(counts["wrong"] or counts["unrunnable"] or not counts))


if __name__ == "__main__":
    sys.exit(check_in_old_runtime(*sys.argv[2:]) if sys.argv[1:2] == ["--check"] else main())
