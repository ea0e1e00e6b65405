import shutil

import pytest

from gpu_kernels import Device, cuda
from tests.gpu_kernels.host_cupy import HostCuPy


@pytest.fixture(scope="session")
def host_cupy(tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("needs g++ to compile the kernels for the host")
    return HostCuPy(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def host_gpu(host_cupy, monkeypatch):
    """Make every `Device` detect a GPU, emulated by the kernels compiled for the host."""
    backend = cuda.CuPyBackend(host_cupy, host_cupy)
    monkeypatch.setattr(cuda, "open_backend", lambda: backend)
    return backend


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "host":
        request.getfixturevalue("host_gpu")
    elif cuda.open_backend() is None:
        pytest.skip("needs a CUDA GPU")
    return Device("cuda", threads=2)
