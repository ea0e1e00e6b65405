import importlib
import warnings

import pytest


@pytest.fixture(params=["tf_keras", "keras"], ids=["keras2", "keras3"])
def keras(request):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about legacy formats and dropped masks
        yield importlib.import_module(request.param)


@pytest.fixture
def assert_matches_keras(tmp_path):
    """Return a callable that saves and converts a model, and compares LiteRT's outputs with Keras's."""
    from tests.readers.keras.oracle import KerasOracle

    return KerasOracle(tmp_path)
