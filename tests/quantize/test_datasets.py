"""Calibration data in the formats that users have."""

import re
import tracemalloc

import numpy as np
import pytest
import soundfile
import tensorflow as tf
from PIL import Image

import batchconv
from batchconv.builder import Builder, Context
from batchconv.ir import Graph, Model, TensorType
from batchconv.options import Options
from batchconv.quantize.samples import load_samples
from tests.oracle import Oracle, floats
from tests.quantize.quantized import Source, create_weights

ROWS = np.array([[1.5, -2, 3], [4, 5.25, 6]], np.float32)
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 4, 6, 3), np.uint8)


def load(calibration, shape, dtype=np.float32, names=("x",), **options):
    context = Context(Options(calibration=calibration, **options))
    inputs = {name: Builder(context).input(TensorType(np.dtype(dtype), shape)) for name in names}
    return load_samples(Model({"main": Graph(inputs, inputs)}), context)["main"]


def stack_samples(samples):
    return np.concatenate([array for (array,) in samples])


def expect_error(message):
    return pytest.raises(batchconv.ConversionError, match=re.escape(message))


def write_images(directory, images=PIXELS):
    for index, image in enumerate(images):
        path = directory / ("cat" if index < 5 else "dog") / f"{index:05}.PNG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return directory


def write_records(path, examples, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for features in examples:
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return path


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_with_an_unnamed_float64_array_and_labels(tmp_path, save):
    save(tmp_path / "data.npz", np.asfortranarray(ROWS, np.float64), labels=np.eye(4)[[3, 1]])
    samples = load(tmp_path / "data.npz", (1, 3))
    np.testing.assert_array_equal(stack_samples(samples), ROWS, strict=True)
    assert (samples.labels, samples[1:].labels) == ([3, 1], [1])


def test_npy_file_npy_directory_and_bare_array(tmp_path):
    (tmp_path / "rows").mkdir()
    np.save(tmp_path / "all.npy", ROWS)
    np.save(tmp_path / "rows/0.npy", ROWS[0])
    np.save(tmp_path / "rows/1.npy", ROWS[1:])
    for calibration in (tmp_path / "all.npy", tmp_path / "rows", ROWS):
        np.testing.assert_array_equal(stack_samples(load(calibration, (1, 3))), ROWS)
    with expect_error("can feed only one input, and the model has 'a'"):
        load(ROWS, (1, 3), names="ab")


def test_integers_are_narrowed_only_without_loss():
    assert load(np.array([[7]]), (1, 1), np.int32)[0][0].dtype == np.int32
    with expect_error("has the dtype int64"):
        load(np.array([[2**40]]), (1, 1), np.int32)


def test_images_are_normalized_per_channel_and_labeled_by_subdirectory(tmp_path):
    (write_images(tmp_path) / ".DS_Store").write_text("hidden")
    mean, std = [120, 110, 100], [50, 60, 70]
    samples = load(tmp_path, (1, 4, 6, 3), normalize=(mean, std))
    expected = (PIXELS - np.float32(mean)) / np.float32(std)
    np.testing.assert_array_equal(stack_samples(samples), expected)
    assert samples.labels == ["cat"] * 5 + ["dog"] * 7
    channels_first = stack_samples(load(tmp_path, (1, 3, 4, 6), normalize=(mean, std)))
    np.testing.assert_array_equal(channels_first, expected.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(stack_samples(load(tmp_path, (1, 4, 6, 3), np.uint8)), PIXELS)
    np.testing.assert_array_equal(stack_samples(load(PIXELS, (1, 4, 6, 3), normalize=(mean, std))), expected)
    with expect_error("--normalize MEAN,STD"):
        load(tmp_path, (1, 4, 6, 3))


def test_images_of_any_size_and_depth_fit_the_input(tmp_path):
    Image.new("RGB", (50, 30), (200, 200, 200)).save(tmp_path / "a.jpg")
    Image.new("RGBA", (3, 3), (200, 200, 200, 255)).save(tmp_path / "b.png")
    Image.fromarray(np.full((9, 9), 200 * 257, np.uint16)).save(tmp_path / "c.png")
    for shape in ((1, 8, 5, 3), (1, 8, 5, 1), (1, 8, 5)):
        actual = stack_samples(load(tmp_path, shape, normalize=(0, 100)))
        np.testing.assert_array_equal(actual, np.full((3, *shape[1:]), 2, np.float32), strict=True)


@pytest.mark.parametrize(
    ("name", "shape"), [("a.jpg", (1, 4, 6, 3)), ("a.wav", (1, 9)), ("a.npy", (1, 9)), ("a.npz", (1, 9))]
)
@pytest.mark.parametrize("content", [b"", b"not a sample"])
def test_an_unreadable_sample_names_its_file(tmp_path, name, shape, content):
    (tmp_path / name).write_bytes(content)
    with expect_error(name):
        load(tmp_path, shape, normalize=(0, 1))


def test_wav_files_are_downmixed_and_fitted_to_the_input(tmp_path):
    soundfile.write(tmp_path / "a.wav", [[0.5, 0], [-0.5, -0.5]], 16000)
    soundfile.write(tmp_path / "b.wav", [0.125] * 9, 16000)
    np.testing.assert_array_equal(stack_samples(load(tmp_path, (1, 3))), [[0.25, -0.5, 0], [0.125] * 3])
    assert load(tmp_path, (3, 1), np.int16)[0][0].tolist() == [[8192], [-16384], [0]]
    with expect_error("not a mono waveform"):
        load(tmp_path, (1, 49, 10))
    soundfile.write(tmp_path / "c.wav", [0.125] * 9, 44100)
    with expect_error("c.wav': the sample rate is 44100 Hz"):
        list(load(tmp_path, (1, 3)))


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("1.5,-2,3\n4,5.25,6", None),
        ("\ufeff1.5,-2,3\r\n4,5.25,6\r\n\r\n", None),
        ("\ufeffa;b;c\n1,5;-2;3\n4;5,25;6\n;;\n", None),
        ("1.5\t-2\t3\n4\t5.25\t6\n", None),
        (",0,1,2\n0,1.5,-2,3\n1,4,5.25,6\n", None),
        ("x,y,z\n1.5,-2,3\n4,5.25,6\n", None),
        ("Label,a,b,c\n7,1.5,-2,3\n0,4,5.25,6\n", [7, 0]),
    ],
)
def test_csv_variants_read_alike(tmp_path, text, labels):
    (tmp_path / "data.csv").write_bytes(text.encode())
    samples = load(tmp_path / "data.csv", (1, 3))
    np.testing.assert_array_equal(stack_samples(samples), ROWS, strict=True)
    assert samples.labels == labels


def test_csv_columns_are_matched_to_inputs_by_name(tmp_path):
    (tmp_path / "data.csv").write_text("b,note,a\n1,text,2\n")
    assert [x.item() for x in load(tmp_path / "data.csv", (1, 1), names="ab")[0]] == [2, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n1,x,3", "line 2: 'x' is not a number"),
        ("1,,3\n1,2,3", "line 1"),
        ("1,2,3\n1,2", "line 2: the row has 2 columns"),
        ("1,2,3,4", "the sample has 4 values"),
        ("1,234;2;3", "'1,234', whose comma may be"),
        ("1,2,nan", "holds NaN"),
        ("", "the calibration data is empty"),
    ],
)
def test_invalid_csv_names_the_cause(tmp_path, text, message):
    (tmp_path / "data.csv").write_text(text)
    with expect_error(message):
        load(tmp_path / "data.csv", (1, 3))


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_tfrecord_of_images(tmp_path, compression):
    examples = [
        {
            "image/encoded": {"bytes_list": {"value": [tf.io.encode_png(image).numpy()]}},
            "image/class/label": {"int64_list": {"value": [index]}},
        }
        for index, image in enumerate(PIXELS)
    ]
    samples = load(write_records(tmp_path / "train-00000", examples, compression), (1, 4, 6, 3), normalize=(0, 1))
    np.testing.assert_array_equal(stack_samples(samples), PIXELS)
    assert samples.labels == list(range(12))


def test_tfrecord_of_floats_and_its_checksum(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [{"x": {"float_list": {"value": row}}} for row in ROWS.tolist()])
    np.testing.assert_array_equal(stack_samples(load(path, (1, 3))), ROWS)
    path.write_bytes(path.read_bytes()[:-6] + bytes(6))
    with expect_error("record 1 is truncated or has a wrong checksum"):
        load(path, (1, 3))


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    def compute(x):
        return tf.nn.conv2d(x, create_weights(3, 3, 3, 2), 4, "VALID")

    return Source(Oracle(tmp_path_factory.mktemp("model")), compute, floats(1, 32, 32, 3))


def test_a_directory_gives_the_same_file_as_its_arrays(image_model, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
    files = {
        image_model.quantize("int8", calibration=data, normalize=(128, 128)).path.read_bytes()
        for data in (write_images(tmp_path, images), (images - 128.0) / 128)
    }
    assert len(files) == 1


def test_samples_are_not_held_in_memory(image_model, tmp_path):
    peaks = []
    for count in (700, 1400):
        np.save(tmp_path / "data.npy", floats(count, 32, 32, 3))
        tracemalloc.start()
        image_model.quantize("int8", calibration=tmp_path / "data.npy", verify=False, accuracy_guard=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.2 * 700 * floats(32, 32, 3).nbytes
