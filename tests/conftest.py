"""Imports nothing heavy, so that `pytest -m gpu` runs on a machine with only NumPy and CuPy."""

from pathlib import Path

import pytest


def pytest_ignore_collect(collection_path, config):
    only_gpu = config.option.markexpr == "gpu"
    return (
        True
        if only_gpu and Path(__file__).parent / "gpu_kernels" not in (collection_path, *collection_path.parents)
        else None
    )


@pytest.fixture
def check(tmp_path):
    """`check(function, *arrays)` converts a TensorFlow function, and compares LiteRT's outputs with TensorFlow's."""
    from tests.oracle import Oracle

    return Oracle(tmp_path)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.saved_models import Models

    return Models(tmp_path_factory.mktemp("models"))
