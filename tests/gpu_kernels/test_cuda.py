import numpy as np
import pytest

from gpu_kernels import OPERATIONS, REDUCTIONS, Device, DeviceError, LazyConstant, Step, cost_model, cuda
from gpu_kernels.source import PREAMBLE, KernelSignature, generate_elementwise_source, generate_reduction_source
from gpu_kernels.table import INEXACT_ULPS
from tests.gpu_kernels.cases import FLOAT_DTYPES, generate_constants, generate_edge_values
from tests.gpu_kernels.host_cupy import format_elementwise_function, format_reduction_function

F32 = np.dtype(np.float32)


def generate_sources():
    return [generate_elementwise_source(KernelSignature.from_constant(constant)) for constant in generate_constants()]


def compile_for_sm_90(source):
    core = pytest.importorskip("cuda.core")
    options = core.ProgramOptions(arch="sm_90", ftz=True)  # as CuPy compiles
    return core.Program(source, code_type="c++", options=options).compile("cubin")


def test_every_elementwise_kernel_compiles_for_sm_90():
    functions = [
        format_elementwise_function(
            f"k{index}", s["in_params"], s["out_params"], s["operation"], 'extern "C" __global__'
        )
        for index, s in enumerate(generate_sources())
    ]
    assert f"k{len(functions) - 1}".encode() in bytes(compile_for_sm_90(PREAMBLE + "".join(functions)).code)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_every_reduction_compiles_for_sm_90(name):
    for dtype in FLOAT_DTYPES:
        source = generate_reduction_source(name, dtype)
        function = format_reduction_function(**source, prefix='extern "C" __global__')
        assert source["name"].encode() in bytes(compile_for_sm_90(source["preamble"] + function).code)


def test_every_operation_matches_numpy(gpu, request):
    if "host" in request.node.name:
        request.getfixturevalue("host_cupy").precompile_kernels(generate_sources())
    covered = set()
    for constant in generate_constants():
        name = constant.steps[0].operation
        with np.errstate(all="ignore"):
            actual, expected = gpu.evaluate(constant), constant.compute()
        label = f"{name} of {constant.source.dtype} to {constant.dtype}"
        assert actual.dtype == expected.dtype
        if OPERATIONS[name].exact:
            np.testing.assert_array_equal(actual, expected, label)
        else:
            info = np.finfo(expected.dtype)
            relative_tolerance = max(INEXACT_ULPS * info.eps, 1e-9 if name.startswith("erf") else 0)
            in_range = np.abs(constant.source) < 9  # NumPy's intermediate results overflow for larger values
            np.testing.assert_allclose(
                actual[in_range], expected[in_range], relative_tolerance, info.tiny, err_msg=label
            )
        covered.add(name)
    assert covered == {name for name, operation in OPERATIONS.items() if operation.cuda}
    assert set(gpu.counts) == {("folds", "cupy")}


def test_kernel_uses_neither_fma_nor_flush_to_zero(gpu, monkeypatch):
    monkeypatch.setattr(cuda, "_MIN_TILE_ELEMENTS", 1000)
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(3, 3, 17, 40)).astype(F32).transpose(3, 0, 1, 2)
    scales = (10.0 ** rng.uniform(-41, 3, (40, 1, 1, 1))).astype(F32)
    constant = (
        LazyConstant(weights)
        .append_step(Step("mul", F32, scales))
        .append_step(Step("sub", F32, scales / 3, operand_first=True))
    )
    assert gpu.evaluate(constant).tobytes() == (scales / 3 - weights * scales).tobytes()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_streaming_broadcast_reversed_and_empty_sources(gpu, dtype, monkeypatch):
    monkeypatch.setattr(cuda, "_MIN_TILE_ELEMENTS", 100)
    values, tiny = np.arange(600, dtype=dtype).reshape(20, 30), np.array(np.finfo(dtype).smallest_subnormal)
    for source in (
        np.broadcast_to(values[1, 1], (20, 30)),
        values[::-1, ::-2],
        values.T,
        values[:0],
        values[2, 2, ...],
    ):
        for constant in (LazyConstant(source), LazyConstant(source).append_step(Step("mul", dtype, tiny))):
            tiles = {}
            gpu.stream([(constant, tiles.__setitem__)])
            assert b"".join(tiles[offset].tobytes() for offset in sorted(tiles)) == constant.compute().tobytes()
            np.testing.assert_allclose(gpu.reduce("sum", constant, ()), constant.compute())


@pytest.mark.parametrize("axes", [(0,), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_match_numpy(gpu, name, axes, monkeypatch):
    monkeypatch.setattr(cuda, "_MIN_TILE_ELEMENTS", 100)
    values = (
        generate_edge_values(F32, 0)
        if name != "sum" and name != "buffer_size"
        else np.linspace(-0.1, 2, 512, dtype=F32)
    )
    constant = LazyConstant(values.reshape(8, 4, 16).transpose(2, 0, 1))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(gpu.reduce(name, constant, axes), Device("cpu").reduce(name, constant, axes), 1e-12)


def test_buffer_sizes(gpu):
    sizes = gpu.compute_buffer_sizes([(), (0,), (3, 5), (2, -1, -3), (2**40, 2**40)], [4, 4, 2, 1, 8])
    np.testing.assert_array_equal(sizes, [4, 0, 30, np.nan, 2.0**83])
    assert gpu.counts == {("buffer_checks", "cupy"): 1}


def test_cuda_is_rejected_without_a_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "open_backend", lambda: None)
    with pytest.raises(DeviceError, match="needs CuPy and a CUDA GPU"):
        Device("cuda")


@pytest.fixture
def low_startup_cost(monkeypatch):
    monkeypatch.setattr(cost_model, "FOLD_STARTUP_COST", 10_000)
    monkeypatch.setattr(cost_model, "MIN_SAVING", 100)


def create_expensive_constant(size):
    return (
        LazyConstant(np.ones(size, F32))
        .append_step(Step("exp", F32))
        .append_step(Step("log", F32))
        .append_step(Step("neg", F32))
    )


def test_auto_starts_the_gpu_only_when_profitable(host_gpu, low_startup_cost):
    auto = Device("auto", threads=1)
    for constant, backend in [
        (LazyConstant(np.ones(100_000, F32)).append_step(Step("neg", F32)), "numpy"),
        (create_expensive_constant(1000), "numpy"),
        (create_expensive_constant(100_000), "cupy"),
        (create_expensive_constant(1000), "cupy"),
        (create_expensive_constant(10), "numpy"),
    ]:
        auto.counts.clear()
        auto.evaluate(constant)
        assert auto.counts == {("folds", backend): 1}


@pytest.mark.parametrize(("threads", "backend"), [(1, "cupy"), (16, "numpy")])
def test_startup_cost_is_amortized_over_streamed_constants(host_gpu, low_startup_cost, threads, backend):
    auto = Device("auto", threads)
    auto.stream([(create_expensive_constant(1000), lambda offset, tile: None)] * 30)
    assert auto.counts == {("folds", backend): 30}


def test_only_auto_falls_back_after_a_gpu_failure(host_gpu, low_startup_cost, monkeypatch):
    def fail(*_):
        raise MemoryError("out of memory")

    monkeypatch.setattr(host_gpu, "evaluate", fail)
    auto, constant = Device("auto", threads=1), create_expensive_constant(100_000)
    np.testing.assert_allclose(auto.evaluate(constant), -1, 1e-6)
    assert auto.gpu_failure == "out of memory"
    with pytest.raises(DeviceError, match="out of memory"):
        Device("cuda").evaluate(constant)
