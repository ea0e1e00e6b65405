"""Check the array kernels against NumPy, and time them from host memory to host memory.

Without a GPU it times the tiled NumPy implementations only. Run it from the root of a checkout, with `PYTHONPATH=.`.
It needs NumPy, ml_dtypes, CuPy and pytest, but not Ray, LiteRT or TensorFlow.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from networks import NETWORKS, generate_samples

from batchconv.builder import Context
from batchconv.ir import Model
from batchconv.ir.types import F32, I8
from batchconv.options import Options
from batchconv.quantize import quantize
from batchconv.quantize.calibration import calibrate
from gpu_kernels import Device, LazyConstant, Step, cuda, get_default_thread_count

MAX_SLOW_VARIANT_MEGABYTES = 256  # for larger arrays, plain NumPy and low thread counts would take minutes


def measure_min_time(function, min_runs=3):
    times = []
    while len(times) < min_runs or (len(times) < 5 and sum(times) < 1):
        result = None  # free the previous result outside the timed region
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def print_table_header(*columns):
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")


def print_row(*cells):
    print("| " + " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in cells) + " |", flush=True)


def build_constant(source, *steps):
    constant = LazyConstant(source)
    for operation, *operand in steps:
        constant = constant.append_step(Step(operation, I8 if operation == "cast" else F32, *map(np.float32, operand)))
    return constant


def build_unary_constant(source):
    return build_constant(source, ["square"], ["neg"], ["exp"], ["sqrt"], ["relu6"])


def stream_first_column(device, constant):
    """Stream `constant` tile by tile, as the writer does, and return the first element of each row."""
    first_column, row_bytes = np.full(constant.shape[0], np.nan), constant.shape[1] * constant.dtype.itemsize

    def sink(offset, tile):
        if not offset % row_bytes:
            first_column[offset // row_bytes :][: len(tile)] = tile[:, 0]

    device.stream([(constant, sink)])
    return first_column


def generate_jobs(megabytes):
    """Yield each job's name, its plain NumPy function, and its function of a `Device`."""
    side = round((megabytes << 18) ** 0.5)
    weights = np.resize(np.random.default_rng(0).random(1_000_003, F32), (side, side))
    scales = np.linspace(0.01, 0.02, side, dtype=F32)[:, None]
    unary = build_unary_constant(weights)
    rounded = build_constant(weights.T, ["div", scales], ["round"], ["maximum", -127], ["minimum", 127], ["cast"])
    shapes = weights.ravel()[: side * side // 8 * 8].reshape(-1, 8)

    def compute_numpy_unary():
        return np.clip(np.sqrt(np.exp(-np.square(weights))), 0, 6)

    def compute_numpy_rounded():
        return np.clip(np.rint(weights.T / scales), -127, 127).astype(I8, "C")[:, 0]

    yield (
        "Unary chain, streamed",
        lambda: compute_numpy_unary()[:, 0],
        lambda device: stream_first_column(device, unary),
    )
    yield "Unary chain, to a new array", compute_numpy_unary, lambda device: device.evaluate(unary)
    yield "Transposing and quantizing", compute_numpy_rounded, lambda device: stream_first_column(device, rounded)
    yield "Range", lambda: weights.max(0), lambda device: device.reduce("max", LazyConstant(weights), (0,))
    yield (
        "Buffer check",
        lambda: shapes.prod(1, np.float64),
        lambda device: device.reduce("buffer_size", LazyConstant(shapes), (1,)),
    )


def time_folds(sizes, has_gpu):
    max_threads = get_default_thread_count()
    devices = {
        f"{n} thread{'s' * (n > 1)}": Device("cpu", n)
        for n in sorted({1, min(2, max_threads), min(4, max_threads), max_threads})
    }
    devices |= {"cuda": Device("cuda"), "auto": Device("auto")} if has_gpu else {}
    print_table_header("Job, in GB/s", "MB", "Plain NumPy", *devices)
    for megabytes in sizes:
        for name, numpy_function, device_function in generate_jobs(megabytes):
            include_slow, rates, expected = megabytes <= MAX_SLOW_VARIANT_MEGABYTES, [], None
            variants = [
                partial(device_function, device) if include_slow or device.threads == max_threads else None
                for device in devices.values()
            ]
            for variant in (numpy_function if include_slow else None, *variants):
                if variant is None:
                    rates.append("")
                    continue
                seconds, result = measure_min_time(variant, min_runs=3 if include_slow else 2)
                result = result.ravel()[:: 1 + result.size // 100_003].copy()
                expected = result if expected is None else expected
                np.testing.assert_allclose(result, expected, rtol=2e-6, err_msg=name)
                rates.append((megabytes << 20) / seconds / 1e9)
            print_row(name, megabytes, *rates)


def time_transfers():
    import cupy
    import cupyx

    size, upload_stream, download_stream = 1 << 28, *(cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    host, device_array = [cupyx.empty_pinned(size, np.uint8) for _ in range(2)], cupy.empty((2, size), np.uint8)

    def send():
        device_array[0].set(host[0], upload_stream)

    def fetch():
        device_array[1].get(download_stream, out=host[1])

    print_table_header("Pinned transfer", "GB/s")
    for name, steps in {
        "To the GPU": [send, upload_stream.synchronize],
        "From the GPU": [fetch],
        "Concurrent, per direction": [send, fetch, upload_stream.synchronize],
        "Round trip": [send, upload_stream.synchronize, fetch],
    }.items():
        print_row(name, size / measure_min_time(lambda steps=steps: [step() for step in steps])[0] / 1e9)


def time_oversized_constant():
    """Stream a constant larger than GPU memory. Its rows overlap, so it does not occupy that much host memory."""
    import cupy

    pool, width, gpu_bytes = cupy.get_default_memory_pool(), 1 << 22, cupy.cuda.Device().mem_info[1]
    pool.free_all_blocks()
    rows, step = int(1.1 * gpu_bytes / 4 / width), 1 << 16
    values = np.resize(np.random.default_rng(0).random(1_000_003, F32), width + rows * step)
    constant = build_unary_constant(np.lib.stride_tricks.sliding_window_view(values, width)[::step])
    seconds, first_column = measure_min_time(lambda: stream_first_column(Device("cuda"), constant), min_runs=1)
    np.testing.assert_allclose(first_column, constant.select((..., 0)).compute(), rtol=2e-6)
    print(
        f"\n{constant.nbytes / 1e9:.0f} GB stream through a GPU with {gpu_bytes / 1e9:.0f} GB in {seconds:.1f} s,",
        end=" ",
    )
    print(f"and CuPy allocates {pool.total_bytes() / 1e6:.0f} MB on it.")


def time_quantization(network, count, choice):
    """Return the seconds and backend of int8 quantization: calibration, rounding and error measurement."""
    graph = NETWORKS[network]()
    options = Options(quantize="int8", calibration=generate_samples(graph, count), accuracy_floor=0)
    start = time.perf_counter()
    quantize(Model({"main": graph}), Context(options, device := Device(choice)))
    return time.perf_counter() - start, "cupy" if ("calibration", "cupy") in device.counts else "numpy"


def time_calibration(count):
    print_table_header(f"Calibrating on {count} samples, in seconds", "cpu", "cuda", "Ratio")
    for name, build_network in NETWORKS.items():
        work = partial(calibrate, graph := build_network(), generate_samples(graph, count))
        work(Device("cuda"))
        cpu, gpu = (measure_min_time(partial(work, Device(choice)), min_runs=1)[0] for choice in ("cpu", "cuda"))
        print_row(name, cpu, gpu, cpu / gpu)


def time_new_processes(counts):
    """Time quantization in new processes, which include CUDA start-up and, with an empty cache, kernel compilation."""
    print_table_header(
        "ResNet-50 to int8, in seconds", "cpu", "cuda, first time", "cuda", "auto, first time", "auto chose"
    )
    for count in counts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            responses = []
            for choice, cache in (("cpu", "a"), ("cuda", "a"), ("cuda", "a"), ("auto", "b")):
                code = f"import kernels; print(*kernels.time_quantization('ResNet-50', {count}, {choice!r}))"
                paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
                env = os.environ | {"CUPY_CACHE_DIR": f"{temporary_directory}/{cache}", "PYTHONPATH": paths}
                responses.append(subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split())
        print_row(f"{count} samples", *(float(seconds) for seconds, _ in responses), responses[-1][1])


def main():
    sections = ["tests", "folds", "calibration", "processes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 16, 256, 4096])
    parser.add_argument("--samples", type=int, nargs="+", default=[64, 1000])
    parser.add_argument("--only", nargs="+", choices=sections, help="all but folds need a GPU")
    arguments = parser.parse_args()
    np.seterr(all="ignore")  # as during a conversion
    has_gpu = cuda.open_backend() is not None
    sections = arguments.only or (sections if has_gpu else ["folds"])
    if not has_gpu and sections != ["folds"]:
        parser.error(f"--only {' '.join(sections)} needs CuPy and a CUDA GPU")
    if "tests" in sections:
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], check=True)
    if "folds" in sections:
        time_folds(arguments.megabytes, has_gpu)
        if has_gpu:
            time_transfers()
            time_oversized_constant()
    if "calibration" in sections:
        time_calibration(arguments.samples[0])
    if "processes" in sections:
        time_new_processes(arguments.samples)


if __name__ == "__main__":
    main()
