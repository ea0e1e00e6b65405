"""Scripts written for `tf.lite`, with only the import changed."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from batchconv import lite
from tests.oracle import assert_matches, floats
from tests.saved_models import IMAGE, PREDICTIONS, SAMPLES, run_in_order

pytestmark = pytest.mark.filterwarnings("ignore:.*not measured")


def get_tensor_dtypes(model):
    return {details["dtype"] for details in lite.Interpreter(model_content=model).get_tensor_details()}


def generate_samples():
    for (image,) in SAMPLES:
        yield [tf.constant(image)]


@pytest.fixture
def converter(models):
    return lite.TFLiteConverter.from_saved_model(str(models.directory / "saved_model"))


def test_float(converter, models):
    converter.experimental_new_converter = True
    converter._experimental_lower_tensor_list_ops = False
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, lite.OpsSet.SELECT_TF_OPS]
    assert_matches(run_in_order(converter.convert(), IMAGE)[0][0], models.keras(IMAGE))


@pytest.mark.parametrize(("types", "stored"), [([], np.int8), ([tf.float16], np.float16)])
def test_weight_only_quantization(converter, models, types, stored):
    converter.optimizations = [lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = types
    model = converter.convert()
    assert stored in get_tensor_dtypes(model)
    assert_matches(run_in_order(model, IMAGE)[0][0], models.keras(IMAGE), 0.03)


@pytest.mark.parametrize(
    ("ops", "interface"),
    [
        (lite.OpsSet.TFLITE_BUILTINS, tf.float32),
        (lite.OpsSet.TFLITE_BUILTINS_INT8, tf.int8),
        (lite.OpsSet.TFLITE_BUILTINS_INT8, tf.uint8),
        (lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8, tf.int16),
    ],
)
def test_integers(converter, models, ops, interface):
    converter.optimizations = {tf.lite.Optimize.OPTIMIZE_FOR_SIZE}
    converter.representative_dataset = lite.RepresentativeDataset(generate_samples)
    converter.target_spec.supported_ops = [ops]
    converter.inference_input_type = converter.inference_output_type = interface
    (y,), (input_details,), (output_details,) = run_in_order(model := converter.convert(), SAMPLES[0][0])
    assert input_details["dtype"] == output_details["dtype"] == interface.as_numpy_dtype
    assert (np.float32 in get_tensor_dtypes(model)) == (interface == tf.float32)
    assert_matches(y, models.keras(SAMPLES[0][0]), 0.05)


def test_a_frozen_graph_with_input_statistics(models):
    converter = lite.TFLiteConverter.from_frozen_graph(
        models.directory / "trained.pb", ["input"], [PREDICTIONS], {"input": [1, 8, 8, 3]}
    )
    converter.inference_type = lite.constants.QUANTIZED_UINT8
    converter.quantized_input_stats = {converter.get_input_arrays()[0]: (128.0, 127.0)}
    (y,), (input_details,), _ = run_in_order(converter.convert(), IMAGE)
    assert input_details["quantization"] == pytest.approx((1 / 127, 128))
    assert_matches(y, models.compute_predictions("trained"), 0.1)


def test_a_keras_file(models):
    converter = lite.TFLiteConverter.from_keras_model_file(models.directory / "keras_model.h5")
    assert converter.get_input_arrays() == ["image"]
    assert_matches(run_in_order(converter.convert(), IMAGE)[0][0], models.keras(IMAGE))


@pytest.mark.parametrize("difference", [keras.layers.Subtract(), keras.layers.Lambda(lambda xs: xs[0] - xs[1])])
def test_a_live_keras_model_keeps_its_order(difference):
    inputs, arrays = [keras.Input((3,), name=name) for name in "za"], [floats(1, 3), floats(1, 3, seed=1)]
    model = keras.Model(inputs, keras.layers.Dense(2)(difference(inputs)))
    assert_matches(run_in_order(lite.TFLiteConverter.from_keras_model(model).convert(), *arrays)[0][0], model(arrays))


def test_a_concrete_function():
    gain, spec = tf.Variable(3.0), tf.TensorSpec([2])
    function = tf.function(lambda z, a: z * gain - a).get_concrete_function(spec, spec)
    model = lite.TFLiteConverter.from_concrete_functions([function]).convert()
    assert_matches(run_in_order(model, floats(2), floats(2, seed=1))[0][0], 3 * floats(2) - floats(2, seed=1))


def test_many_results_keep_their_order():
    function = tf.function(lambda x: [x + float(n) for n in range(12)]).get_concrete_function(tf.TensorSpec([2]))
    model = lite.TFLiteConverter.from_concrete_functions([function]).convert()
    assert_matches(run_in_order(model, floats(2))[0], function(floats(2)))


def test_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [2])
        y = x + tf.compat.v1.get_variable("offset", initializer=floats(2))
        session.run(tf.compat.v1.global_variables_initializer())
        model = lite.TFLiteConverter.from_session(session, [x], [y]).convert()
    assert_matches(run_in_order(model, floats(2))[0][0], 2 * floats(2))


def test_no_setting_is_ignored(converter):
    with pytest.raises(AttributeError, match="Did you mean 'optimizations'"):
        converter.optimisations = [lite.Optimize.DEFAULT]
    with pytest.raises(AttributeError, match="supported_types"):
        converter.target_spec.supported_type = [tf.float16]
    with pytest.raises(lite.ConverterError, match="StableHLO"):
        converter.experimental_use_stablehlo_quantizer = True
    converter.representative_dataset = generate_samples
    with pytest.warns(UserWarning, match="no effect without optimizations"):
        converter.convert()
    converter.optimizations = [lite.Optimize.EXPERIMENTAL_SPARSITY]
    with pytest.raises(lite.ConverterError, match="sparse"):
        converter.convert()


def test_accuracy_guard_error_names_the_attribute_that_disables_it(converter):
    converter.optimizations = [lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[IMAGE]]
    with pytest.raises(lite.ConverterError, match=r"(?s)one sample.*batchconv_options"):
        converter.convert()
    converter.batchconv_options = {"accuracy_guard": False}
    assert np.int8 in get_tensor_dtypes(converter.convert())
