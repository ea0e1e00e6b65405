"""Show that time grows linearly with the graph, and that memory does not grow with the weights."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import batchconv
from batchconv.readers.tensorflow import messages_pb2 as pb

_WRITE_SAVED_MODEL = """
import sys, numpy as np, tensorflow as tf
module, rng = tf.Module(), np.random.default_rng(0)
module.layers = [tf.Variable((rng.random((8192, 8192), "float32") - 0.5) / 25) for _ in range(int(sys.argv[2]))]
def serve(x):
    for weights in module.layers:
        x = tf.tanh(x @ weights)
    return {"y": x}
function = tf.function(serve, autograph=False).get_concrete_function(tf.TensorSpec([1, 8192], name="x"))
tf.saved_model.save(module, sys.argv[1], signatures=function)
x = rng.random((1, 8192), "float32")
np.savez(sys.argv[1] + ".npz", x=x, y=function(tf.constant(x))["y"])
"""
_CONVERT = """
import resource, sys, batchconv
result = batchconv.convert(sys.argv[1], sys.argv[2], verify=False)
print(f"{result.bytes / 1e9:.1f} GB in {result.seconds:.1f} s, peak {resource.getrusage(0).ru_maxrss / 1e3:.0f} MB")
"""


def build_graph_def(node_count, is_wide):
    graph = pb.GraphDef(versions={"producer": 1000})
    x = graph.node.add(name="n0", op="Placeholder")
    x.attr["dtype"].type = pb.DT_FLOAT
    x.attr["shape"].shape.dim.add(size=8)
    for index in range(1, node_count, 3):
        tensor = graph.node.add(name=f"n{index}", op="Const").attr["value"].tensor
        tensor.dtype, tensor.tensor_content = pb.DT_FLOAT, np.float32(index + 1).tobytes()
        graph.node.add(name=f"n{index + 1}", op="Mul", input=["n0" if is_wide else f"n{index - 1}", f"n{index}"])
        graph.node.add(name=f"n{index + 2}", op="Tanh", input=[f"n{index + 1}"])
    if is_wide:
        graph.node.add(name="y", op="Pack", input=[f"n{index + 2}" for index in range(1, node_count, 3)])
    return graph.SerializeToString()


def time_graphs(directory):
    print("| Nodes | Deep chain, µs per node | Wide graph, µs per node |\n|---|---|---|")
    for node_count in (1000, 1000, 10_000, 100_000):  # the first round warms up
        cells = []
        for is_wide in (False, True):
            (directory / "graph.pb").write_bytes(build_graph_def(node_count, is_wide))
            start = time.perf_counter()
            batchconv.convert(directory / "graph.pb", directory / "graph.tflite", verify=False)
            cells.append(f"{(time.perf_counter() - start) / node_count * 1e6:.0f}")
        print(f"| {node_count:,} | " + " | ".join(cells) + " |")


def convert_large_model(directory, gigabytes):
    source, output = directory / "large", directory / "large.tflite"
    layers = str(int(np.ceil(gigabytes * 1e9 / 2**28)))
    subprocess.run([sys.executable, "-c", _WRITE_SAVED_MODEL, source, layers], check=True, stderr=subprocess.DEVNULL)
    subprocess.run([sys.executable, "-c", _CONVERT, source, output], check=True)
    output.unlink()
    print(
        "LiteRT's output compared with TensorFlow's:",
        batchconv.convert(source, output, recorded=f"{source}.npz").verification,
    )
    shutil.rmtree(source)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5, help="size of the SavedModel; 0 skips that benchmark")
    size = parser.parse_args().gigabytes
    with tempfile.TemporaryDirectory() as temporary_directory:
        time_graphs(Path(temporary_directory))
        if size:
            convert_large_model(Path(temporary_directory), size)
