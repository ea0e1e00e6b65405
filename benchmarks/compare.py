"""Time batchconv and TensorFlow's converter on a directory of cases.

A case is a directory with a model, an `io.npz` of inputs (`in0`, `in1`, ...) and a `case.json` with `model`, `kind`,
`inputs`, `outputs` and, for a SavedModel, `signature`. Ratios are TensorFlow's measurement divided by batchconv's.
"""

import argparse
import compileall
import importlib.util
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
from worker import CALIBRATION_SAMPLES, WARM_RUNS, WARM_SECONDS, generate_calibration_samples, get_batchconv_options

BATCHCONV = [sys.executable, "-m", "batchconv"]


class Worker:
    def __init__(self, converter):
        command = [sys.executable, Path(__file__).with_name("worker.py"), converter]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, bufsize=1
        )

    def send_request(self, request, **overrides):
        print(json.dumps(request | overrides), file=self.process.stdin)
        return json.loads(self.process.stdout.readline() or '{"error": "the worker process exited", "died": true}')

    def close(self):
        self.process.kill()
        self.process.wait()


def iterate_requests(arguments, output):
    for path in sorted(arguments.cases.glob("*/case.json"))[:: arguments.every]:
        case, case_directory = json.loads(path.read_text()), path.parent.resolve()
        if not any(fnmatch(word, glob) for word in (case_directory.name, case["kind"]) for glob in arguments.only):
            continue
        with np.load(case_directory / "io.npz") as arrays:
            shapes = {name: arrays[f"in{index}"].shape for index, name in enumerate(case["inputs"])}
        paths = {
            "model": str(case_directory / case["model"]),
            "recording": str(case_directory / "io.npz"),
            "output": str(output),
        }
        options = {
            "shapes": None if case.get("keep_shapes") else shapes,
            "quantize": arguments.quantize,
            "sample_count": arguments.samples,
            "verify": arguments.verify,
            "name": case_directory.name,
        }
        yield case_directory.name, case | paths | options


def measure_median_time(measure):
    """Return the median of the seconds that `measure` returns, with the repetition limits of the warm measurements."""
    times = []
    while len(times) < WARM_RUNS and sum(times) < WARM_SECONDS:
        times.append(measure())
    return statistics.median(times)


def fill_page_cache(model):
    """Read the files in the directory of `model`, so that neither converter waits for the disk."""
    for path in model.parent.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass


def measure_in_fresh_process(converter, request):
    """Measure the time from process start to the first output file, the peak memory, and the warm conversion time."""
    output, responses = Path(request["output"]), []
    with ExitStack() as worker_stack:

        def time_first_conversion():
            worker_stack.close()
            output.unlink(missing_ok=True)
            start, worker = time.perf_counter(), worker_stack.enter_context(closing(Worker(converter)))
            responses.append((worker, worker.send_request(request, single=True)))
            return time.perf_counter() - start

        process = measure_median_time(time_first_conversion)
        worker, first_response = responses[-1]
        if "error" in first_response:
            return first_response
        measurements = {
            "process": process,
            "peak": first_response["peak"],
            "warm": worker.send_request(request)["seconds"],
        }
        if converter == "batchconv":
            measurements["floor"] = time_file_copy(output)
            if "error" in (verified := worker.send_request(request, verify=True)):
                return verified
            measurements["verified"] = verified["seconds"]
            measurements["command"] = measure_median_time(lambda: time_command(build_convert_command(request), output))
        return measurements


def prepare_file_options(request):
    """Return the options of `request` with the calibration samples in a file, as a command or manifest requires."""
    options = get_batchconv_options(request)
    if samples := generate_calibration_samples(request):
        options["calibration"] = str(Path(request["output"]).with_name(f"{request['name']}.npz"))
        np.savez(options["calibration"], **{name: [sample[name] for sample in samples] for name in samples[0]})
    return options


def build_convert_command(request):
    options, flags = prepare_file_options(request), []
    for name, shape in options.pop("input_shapes", {}).items():
        flags += ["--input-shape", f"{name}={','.join(map(str, shape))}"]
    for name, value in options.items():
        flags += [
            "--signature" if name == "signatures" else f"--{name}",
            value if isinstance(value, str) else ",".join(value),
        ]
    return ["convert", request["model"], "-o", request["output"], *flags]


def time_command(arguments, output):
    output.unlink(missing_ok=True)
    start = time.perf_counter()
    subprocess.run([*BATCHCONV, *arguments, "--no-verify"], check=True, capture_output=True)
    return time.perf_counter() - start


def time_batch_run(converted, temporary_directory, flags):
    """Return the seconds that one `batchconv run` takes for all `converted` requests."""
    models = [{"source": x["model"], "name": x["name"]} | prepare_file_options(x) for x in converted]
    (manifest := temporary_directory / "zoo.yaml").write_text(json.dumps({"version": 1, "models": models}))
    for request in converted:
        fill_page_cache(Path(request["model"]))
    with tempfile.TemporaryDirectory(dir=temporary_directory) as output_directory:
        return time_command(["run", manifest, "-o", output_directory, *flags], Path(output_directory) / "report.json")


def time_file_copy(path):
    copy, start = path.with_suffix(".copy"), time.perf_counter()
    shutil.copyfile(path, copy)
    seconds = time.perf_counter() - start
    copy.unlink()
    return seconds


def measure_in_shared_process(workers, converter, request):
    if converter not in workers:
        workers[converter] = Worker(converter)
        workers[converter].send_request(request, single=True)
    response = workers[converter].send_request(request, single=True)
    if response.get("died"):
        workers.pop(converter).close()
    return response if "error" in response else {"warm": response["seconds"]}


def compute_ratios(candidate, baseline):
    """Return the ratios of `baseline` to `candidate`.

    TensorFlow never verifies, and its command is no faster than its process, so its warm and process times are the
    baselines for those columns.
    """
    baseline_keys = {"verified": "warm", "command": "process"}
    return {key: baseline[baseline_keys.get(key, key)] / candidate[key] for key in candidate if key != "floor"}


def format_row(name, candidate, baseline):
    """Format one table row. If TensorFlow failed, only batchconv's measurements are shown."""
    baseline = dict.fromkeys(candidate, math.nan) if "error" in baseline else baseline
    ratio = compute_ratios(candidate, baseline)
    cells = [f"{baseline['warm'] * 1e3:,.0f}", f"{candidate['warm'] * 1e3:,.0f}", f"{ratio['warm']:.1f}"]
    if "process" in candidate:
        cells += [f"{ratio[key]:.1f}" for key in ("verified", "process", "command")]
        cells += [
            f"{baseline['peak'] / 1e6:,.0f}",
            f"{candidate['peak'] / 1e6:,.0f}",
            f"{candidate['warm'] / candidate['floor']:.1f}",
        ]
    return f"| {name} | " + " | ".join(cells).replace("nan", "-") + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="case names or kinds")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth case")
    parser.add_argument("--quantize", choices=["float16", "dynamic", "int4", "int8", "int16x8", "uint8"])
    parser.add_argument(
        "--small", action="store_true", help="measure only warm times, in one process for each converter"
    )
    parser.add_argument("--samples", type=int, default=CALIBRATION_SAMPLES, metavar="N", help="calibration samples")
    parser.add_argument("--verify", action="store_true", help="with --small, include verification in batchconv's time")
    parser.add_argument("--ray", metavar="ADDRESS", help="also time `batchconv run` on this Ray cluster, or on `local`")
    parser.add_argument("--json", type=Path, help="write all measurements to this file")
    arguments = parser.parse_args()

    if arguments.small and arguments.ray:
        parser.error("--ray cannot be combined with --small, which does not time `batchconv run`")
    if arguments.verify and not arguments.small:
        parser.error("--verify requires --small; without it, the Verified column includes verification")
    columns = ["Model", "TensorFlow, ms", "batchconv, ms", "Warm"]
    if not arguments.small:
        columns += ["Verified", "Process", "Command", "TensorFlow, MB", "batchconv, MB", "Time / lower bound"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for package in ("batchconv", "gpu_kernels"):  # precompile bytecode, as in an installed package such as TensorFlow
        compileall.compile_dir(Path(importlib.util.find_spec(package).origin).parent, quiet=1)
    results, workers, converted, runs = {}, {}, [], {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, request in iterate_requests(arguments, Path(temporary_directory) / "model.tflite"):
            fill_page_cache(Path(request["model"]))
            candidate, baseline = (
                measure_in_shared_process(workers, converter, request)
                if arguments.small
                else measure_in_fresh_process(converter, request)
                for converter in ("batchconv", "tensorflow")
            )
            print(
                f"| {name} | rejected: {candidate['error']!r} |"
                if "error" in candidate
                else format_row(name, candidate, baseline),
                flush=True,
            )
            if "error" not in candidate and "error" not in baseline:
                results[name] = candidate, baseline
                converted.append(request)
        if converted and not arguments.small:
            executors = {"local": ["--no-ray"]} | ({"Ray": ["--ray", arguments.ray]} if arguments.ray else {})
            runs = {
                name: time_batch_run(converted, Path(temporary_directory), flags) for name, flags in executors.items()
            }
    for worker in workers.values():
        worker.close()
    model_ratios = [compute_ratios(*pair) for pair in results.values()]
    print(f"\n{len(model_ratios)} models that both convert.")
    for key in model_ratios[0] if model_ratios else ():
        values = [ratio[key] for ratio in model_ratios]
        print(f"{key}: geometric mean {statistics.geometric_mean(values):.1f}, minimum {min(values):.1f}")
    for name, seconds in runs.items():
        baseline_seconds = sum(baseline["warm"] for _, baseline in results.values())
        print(
            f"run, {name}: {seconds:.1f} s against TensorFlow's {baseline_seconds:.0f} s in a warm loop, "
            f"{baseline_seconds / seconds:.1f}"
        )
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
