"""The containers: memory-mapped weights, and corrupt or malformed files."""

import json
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest

import batchconv
from batchconv import readers
from batchconv.builder import Context
from batchconv.options import Options
from batchconv.readers.keras.files import open_file
from gpu_kernels import MappedFile
from tests.oracle import assert_matches, floats, run_litert
from tests.readers.keras.oracle import build_model, initialize_random_weights

X = floats(2, 30)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    initialize_random_weights(model := build_model(keras, keras.layers.Dense(40, name="y"), X))
    for name in ("m.keras", "m.h5"):
        model.save(directory / name)
    model.save_weights(directory / "m.weights.h5")
    return directory, np.asarray(model(X))


@pytest.fixture
def directory(saved_model, tmp_path):
    return shutil.copytree(saved_model[0], tmp_path / "copy")


def assert_rejected(path, message):
    with pytest.raises(batchconv.ConversionError, match=message):
        batchconv.convert(path, path.with_suffix(".tflite"), verify=False)


def rebuild_archive(directory, compression=zipfile.ZIP_STORED, **replacements):
    with (
        zipfile.ZipFile(directory / "m.keras") as old,
        zipfile.ZipFile(directory / "new.keras", "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, replacements.get(name.partition(".")[0], old.read(name)))
    return directory / "new.keras"


def find_kernel_path(file):
    return next(f"model_weights/y/{name}" for name in file["model_weights/y"].attrs["weight_names"] if "kernel" in name)


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_weights_are_views_of_the_file(directory, name):
    weights = open_file(directory / name).weights
    kernel = weights.read_array(next(path for path in weights.paths if path.endswith(("kernel", "dense/vars/0"))))
    assert kernel.shape == (30, 40)
    assert isinstance(kernel.base, MappedFile)


def test_compressed_files_convert(directory, saved_model):
    with h5py.File(directory / "m.h5", "r+") as file:
        kernel = file.pop(path := find_kernel_path(file))[()]
        file.create_dataset(path, data=kernel.astype(">f4"), compression="gzip", chunks=(7, 7))
    for source in (directory / "m.h5", rebuild_archive(directory, zipfile.ZIP_DEFLATED)):
        assert batchconv.convert(source, directory / "out.tflite").verification.status == "verified"
        assert_matches(run_litert(directory / "out.tflite", {"x0": X})["y"], saved_model[1])


def test_rejects_weights_only_file(directory):
    assert_rejected(directory / "m.weights.h5", "contains only weights")


def test_other_archives_and_hdf5_files(directory):
    with zipfile.ZipFile(directory / "other.zip", "w") as archive:
        archive.writestr("notes.txt", "nothing")
    assert_rejected(directory / "other.zip", "lacks the Keras config.json")
    h5py.File(directory / "other.h5", "w").close()
    assert_rejected(directory / "other.h5", "no Keras model")


def test_a_zip_bomb(directory):
    assert_rejected(rebuild_archive(directory, zipfile.ZIP_DEFLATED, model=bytes(70 << 20)), "would expand")


def test_an_hdf5_bomb(directory):
    with h5py.File(directory / "m.h5", "r+") as file:
        del file[path := find_kernel_path(file)]
        file.create_dataset(path, (1 << 20, 1 << 20), "f4", chunks=(8, 8))[0, 0] = 1
    assert_rejected(directory / "m.h5", "would expand")


def test_external_links(directory):
    with h5py.File(directory / "m.h5", "r+") as file:
        del file[path := find_kernel_path(file)]
        file[path] = h5py.ExternalLink(str(directory / "m.weights.h5"), "layers/dense/vars/0")
    assert_rejected(directory / "m.h5", "external HDF5 link")


def test_external_storage(directory):
    (directory / "outside.bin").write_bytes(bytes(4800))
    with h5py.File(directory / "m.h5", "r+") as file:
        del file[path := find_kernel_path(file)]
        file.create_dataset(path, (30, 40), "f4", external=[(str(directory / "outside.bin"), 0, 4800)])
    assert_rejected(directory / "m.h5", "external storage")


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.99])
def test_rejects_truncated_files(directory, name, fraction):
    data = (directory / name).read_bytes()
    (directory / name).write_bytes(data[: int(len(data) * fraction)])
    assert_rejected(directory / name, "truncated")


def test_a_changed_weight_fails_the_checksum(directory):
    data = bytearray((directory / "m.keras").read_bytes())
    data[len(data) * 2 // 3] ^= 1
    (directory / "m.keras").write_bytes(data)
    assert_rejected(directory / "m.keras", "checksum")


def test_rejects_unknown_setting(directory):
    config = json.loads(zipfile.ZipFile(directory / "m.keras").read("config.json"))
    config["config"]["layers"][1]["config"]["twist"] = 3
    assert_rejected(rebuild_archive(directory, config=json.dumps(config)), "twist=3 is not supported")


def test_corrupt_config_raises_only_conversion_error(directory):
    config = json.loads(zipfile.ZipFile(directory / "m.keras").read("config.json"))
    containers, rejection_count = [config], 0
    for container in containers:
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            value = container[key]
            if isinstance(value, dict | list) and "initializer" not in str(key):
                containers.append(value)
            for invalid_value in (None, "?", [-5]):
                container[key] = invalid_value
                try:
                    readers.read(
                        readers.identify(rebuild_archive(directory, config=json.dumps(config))), Options(), Context()
                    )
                except batchconv.ConversionError:
                    rejection_count += 1
            container[key] = value
    assert rejection_count > 50


def test_rejects_exponentially_nested_models(directory):
    def make_tensor_ref(name, call):
        return {"class_name": "__keras_tensor__", "config": {"keras_history": [name, call, 0]}}

    config = json.loads(zipfile.ZipFile(directory / "m.keras").read("config.json"))
    first, _ = config["config"]["layers"]
    for _ in range(40):
        calls = [{"args": [make_tensor_ref("x0", 0)]}, {"args": [make_tensor_ref("inner", 0)]}]
        layers = [first, {**config, "name": "inner", "inbound_nodes": calls}]
        config = {**config, "config": {**config["config"], "layers": layers, "output_layers": ["inner", 2, 0]}}
    assert_rejected(rebuild_archive(directory, config=json.dumps(config)), "more than 100,000 layers")
