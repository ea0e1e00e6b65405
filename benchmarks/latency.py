"""Compare the operator counts and LiteRT latency of the files that batchconv and TensorFlow's converter write.

Cases are as for compare.py. The two files run alternately on one thread with XNNPACK, and are timed by that thread's
CPU time. Each pair is batchconv / TensorFlow. The ratio is the median over rounds of TensorFlow's time / batchconv's.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import Model
from compare import Worker, iterate_requests

MIN_ROUNDS, MIN_ROUND_SECONDS = 5, 0.002


class LoadedModel:
    """A model in the interpreter, with the recorded inputs of `request`."""

    def __init__(self, path, request):
        self.interpreter = Interpreter(model_path=str(path), num_threads=1)
        with np.load(request["recording"]) as arrays:
            feeds = [arrays[f"in{index}"] for index in range(len(request["inputs"]))]
        details = self.interpreter.get_input_details()
        if request["kind"] == "saved_model":
            named = self.interpreter.get_signature_runner(request["signature"]).get_input_details()
            details = [named[name] for name in request["inputs"]]
        self.feeds = {detail["index"]: feed for detail, feed in zip(details, feeds, strict=True)}
        for index, feed in self.feeds.items():
            self.interpreter.resize_tensor_input(index, feed.shape)
        self.interpreter.allocate_tensors()
        self.measure_latency(2)
        model = Model.GetRootAs(np.memmap(path, mode="r"))
        self.operators = sum(model.Subgraphs(i).OperatorsLength() for i in range(model.SubgraphsLength()))

    def measure_latency(self, call_count):
        start = time.thread_time()
        for _ in range(call_count):
            for index, feed in self.feeds.items():
                self.interpreter.set_tensor(index, feed)
            self.interpreter.invoke()
        return (time.thread_time() - start) / call_count

    def get_execution_plan(self):
        """Return the operator names in the main graph's execution plan. Each XNNPACK partition is one DELEGATE."""
        operators = self.interpreter._get_ops_details()
        # Delegate nodes come last, so they override the operators that they replace.
        producers = {tensor: operator for operator in operators for tensor in operator["outputs"]}
        tensors, executed = [detail["index"] for detail in self.interpreter.get_output_details()], {}
        for tensor in tensors:
            if (producer := producers.get(tensor)) and producer["index"] not in executed:
                executed[producer["index"]] = producer["op_name"]
                tensors.extend(producer["inputs"])
        return list(executed.values())


def run_interleaved(files, request, seconds):
    """Run `files` alternately for `seconds`; return the loaded models and their latencies in each round."""
    models = [LoadedModel(path, request) for path in files]
    call_count = int(MIN_ROUND_SECONDS / models[0].measure_latency(1)) + 1
    rounds, stop = [], time.thread_time() + seconds
    while len(rounds) < MIN_ROUNDS or time.thread_time() < stop:
        rounds.append([model.measure_latency(call_count) for model in models])
    return models, rounds


def measure_models(files, request, seconds):
    """Measure `files` in both orders, because the first of two identical files is slower by up to 5%."""
    swapped = [latencies[::-1] for latencies in run_interleaved(files[::-1], request, seconds / 2)[1]]
    models, rounds = run_interleaved(files, request, seconds / 2)
    plans = [model.get_execution_plan() for model in models]
    ratios = [statistics.median(baseline / candidate for candidate, baseline in half) for half in (rounds, swapped)]
    return {
        "operators": [model.operators for model in models],
        "partitions": [plan.count("DELEGATE") for plan in plans],
        "undelegated": [len(plan) - plan.count("DELEGATE") for plan in plans],
        "ms": [round(statistics.median(times) * 1e3, 3) for times in zip(*rounds, *swapped)],
        "ratio": statistics.geometric_mean(ratios),
    }


def convert_with_tensorflow(cases, cache_directory):
    """Convert the `cases` that have no cached output or failure in `cache_directory`.

    The worker exits before any timing.
    """
    worker = Worker("tensorflow")
    for name, request in cases.items():
        path, failure = cache_directory / f"{name}.tflite", cache_directory / f"{name}.failed"
        if not path.exists() and not failure.exists():
            response = worker.send_request(request, single=True, output=str(path))
            if "error" in response:
                failure.write_text(response["error"])
            if response.get("died"):
                worker = Worker("tensorflow")
    worker.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("kept", type=Path, help="the directory that caches TensorFlow's output files between runs")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="case names or kinds")
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each model")
    parser.add_argument("--json", type=Path, help="write all measurements to this file")
    parser.set_defaults(every=1, quantize=None)
    arguments = parser.parse_args()

    arguments.kept.mkdir(parents=True, exist_ok=True)
    print("| Model | Operators | Partitions | Undelegated | Latency, ms | Ratio |\n" + "|---" * 6 + "|")
    results = {}
    with tempfile.TemporaryDirectory() as temporary_directory, closing(Worker("batchconv")) as worker:
        cases = dict(iterate_requests(arguments, candidate := Path(temporary_directory) / "model.tflite"))
        convert_with_tensorflow(cases, arguments.kept)
        for name, request in cases.items():
            baseline = arguments.kept / f"{name}.tflite"
            if not baseline.exists() or "error" in worker.send_request(request, single=True):
                continue
            try:
                measurements = results[name] = measure_models([candidate, baseline], request, arguments.seconds)
            except (RuntimeError, ValueError) as error:
                print(f"| {name} | does not run: {str(error).splitlines()[0][:80]} |", flush=True)
                continue
            pairs = [
                " / ".join(map(str, measurements[key])) for key in ("operators", "partitions", "undelegated", "ms")
            ]
            print(f"| {name} | {' | '.join(pairs)} | {measurements['ratio']:.2f} |", flush=True)
    print(f"\n{len(results)} models that both convert.")
    if results:
        counts, ratios = ([measurements[key] for measurements in results.values()] for key in ("operators", "ratio"))
        candidate, baseline = map(sum, zip(*counts))
        print(f"operators: {candidate} / {baseline}, more than TensorFlow's in {sum(a > b for a, b in counts)} models")
        print(f"latency: geometric mean {statistics.geometric_mean(ratios):.2f}, minimum {min(ratios):.2f}")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
