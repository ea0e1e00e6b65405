"""The test oracle: compares a converted model's outputs in LiteRT with TensorFlow's."""

import itertools

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import batchconv

RESOLVERS = (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)


def floats(*shape, low=-2.0, high=2.0, seed=0, dtype=np.float32):
    """Seeded values. Tensors of one shape need different seeds to differ."""
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype(dtype)


def integers(*shape, low=0, high=10, seed=0, dtype=np.int32):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def run_litert(path, feeds, signature="serving_default", resolver=OpResolverType.AUTO):
    """Run the model at `path` on the named `feeds`, and return its outputs by name."""
    interpreter = Interpreter(model_path=str(path), experimental_op_resolver_type=resolver)
    runner = interpreter.get_signature_runner(signature)
    try:
        return runner(**feeds)
    except ValueError as error:
        if "Invalid tensor size" not in str(error):  # the binding's error for an empty output
            raise
    details = runner.get_output_details().items()
    return {
        k: np.empty(d["shape"], d["dtype"]) if 0 in d["shape"] else interpreter.get_tensor(d["index"])
        for k, d in details
    }


def assert_matches(actual, expected, tolerance=1e-5):
    """Compare floats within `tolerance` times the maximum absolute expected value, and other dtypes exactly."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if expected.dtype.kind in "OS":
        assert actual.astype("S").tolist() == expected.astype("S").tolist()
        return
    assert actual.dtype == expected.dtype
    if expected.dtype.kind in "fc":
        scale = max(float(np.abs(expected[np.isfinite(expected)]).max(initial=0)), 1e-2)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)


class Oracle:
    """Models have inputs x0, x1, ... and outputs y0, y1, ..."""

    def __init__(self, directory):
        self.directory, self._model_counter = directory, itertools.count()

    def __call__(self, function, *arrays, shapes=None, form="graphdef", also=(), tolerance=1e-5, **options):
        """Returns the conversion's `Result`.

        `shapes` are the inputs' declared shapes, with None for unknown dimensions. `also` holds further tuples of
        inputs to run the same file on. `form` is "graphdef", "saved_model", or "tf1" for a graph built with TF1's
        control flow.
        """
        arrays = [np.asarray(array) for array in arrays]
        source, names, compute = self.export(function, arrays, shapes, form)
        output = source.with_suffix(".tflite")
        result = batchconv.convert(source, output, **names, **options)
        for inputs in (arrays, *also):
            expected_outputs = compute(*inputs)
            for resolver in RESOLVERS:
                actual = run_litert(output, {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}, resolver=resolver)
                for index, expected in enumerate(expected_outputs):
                    assert_matches(actual[f"y{index}"], expected, tolerance)
        return result

    def export(self, function, arrays, shapes=None, form="graphdef"):
        """Return the model's path, its `inputs` and `outputs` options, and a function that runs it in TensorFlow."""
        shapes = shapes or [array.shape for array in arrays]
        dtypes = [tf.string if array.dtype.kind in "OSU" else tf.as_dtype(array.dtype) for array in arrays]
        specs = [tf.TensorSpec(shape, dtype, f"x{i}") for i, (shape, dtype) in enumerate(zip(shapes, dtypes))]
        path = self.directory / f"model{next(self._model_counter)}"
        if form == "saved_model":
            serve = tf.function(
                lambda *xs: {f"y{i}": y for i, y in enumerate(tf.nest.flatten(function(*xs)))}, autograph=False
            )
            concrete = serve.get_concrete_function(*specs)
            module = tf.Module()
            module.held = list(concrete.variables)
            tf.saved_model.save(module, str(path), signatures=concrete)

            def call(*inputs):
                results = concrete(*map(tf.constant, inputs))
                return [results[f"y{i}"].numpy() for i in range(len(results))]

            return path, {}, call
        if form == "tf1":
            tf.compat.v1.disable_control_flow_v2()
        try:
            with tf.Graph().as_default() as graph:
                xs = [tf.compat.v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in specs]
                ys = [tf.identity(y, f"y{i}") for i, y in enumerate(tf.nest.flatten(function(*xs)))]
        finally:
            tf.compat.v1.enable_control_flow_v2()
        path = path.with_suffix(".pb")
        path.write_bytes(graph.as_graph_def().SerializeToString())

        def run(*inputs):
            # Grappler's rewrites are not the oracle, and they take time.
            config = tf.compat.v1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
            with tf.compat.v1.Session(graph=graph, config=config) as session:
                return session.run(ys, dict(zip(xs, inputs)))

        return path, {"inputs": [x.op.name for x in xs], "outputs": [y.op.name for y in ys]}, run
