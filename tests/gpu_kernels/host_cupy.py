"""A fake CuPy that compiles the real kernel source for the host, so that the CUDA backend runs without a GPU."""

import ctypes
import hashlib
import subprocess
import types

import numpy as np

from gpu_kernels.source import C_TYPES

_HOST_PREAMBLE = """
#include <math.h>
#define __device__
inline double from_float32(float x) { return x; }
inline float to_float32(double x) { return (float)x; }
inline double from_float16(unsigned short x) { _Float16 h; __builtin_memcpy(&h, &x, 2); return h; }
inline unsigned short to_float16(double x) {
  _Float16 h = (_Float16)x; unsigned short y; __builtin_memcpy(&y, &h, 2); return y;
}
inline double not_a_number() { return NAN; }
inline double infinite() { return INFINITY; }
"""


def parse_parameters(text):
    return [(np.dtype(dtype), name) for dtype, name in map(str.split, text.split(","))]


def format_elementwise_function(name, in_params, out_params, operation, prefix='extern "C"'):
    inputs, [(out, _)] = parse_parameters(in_params), parse_parameters(out_params)
    arguments = "".join(f"const {C_TYPES[dtype]}* {key}_all, " for dtype, key in inputs)
    loads = "".join(f"const {C_TYPES[dtype]} {key} = {key}_all[i];" for dtype, key in inputs)
    loop = f"for (long long i = 0; i < n; ++i) {{ {loads} {C_TYPES[out]}& y = y_all[i]; {operation}; }}"
    return f"{prefix} void {name}({arguments}{C_TYPES[out]}* y_all, long long n) {{ {loop} }}\n"


def format_reduction_function(
    name, in_params, map_expr, reduce_expr, post_map_expr, identity, prefix='extern "C"', **_
):
    [(dtype, _)] = parse_parameters(in_params)
    step = f"const {C_TYPES[dtype]} x = all[row * n + i]; const double b = {map_expr}; a = {reduce_expr};"
    row = f"double a = {identity}; for (long long i = 0; i < n; ++i) {{ {step} }} double& y = ys[row]; {post_map_expr};"
    loop = f"for (long long row = 0; row < rows; ++row) {{ {row} }}"
    return f"{prefix} void {name}(const {C_TYPES[dtype]}* all, double* ys, long long rows, long long n) {{ {loop} }}\n"


class DeviceArray(np.ndarray):
    def set(self, array, stream=None):
        assert array.shape == self.shape and array.dtype == self.dtype and self.flags.c_contiguous
        self[...] = array

    def get(self):
        return np.array(self)


class Stream:
    def __init__(self, non_blocking):
        assert non_blocking

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False

    def synchronize(self):
        return None


def _call_kernel(function, *arguments):
    function(*(ctypes.c_longlong(x) if isinstance(x, int) else ctypes.c_void_p(x.ctypes.data) for x in arguments))


class HostCuPy:
    """Emulates both `cupy` and `cupyx`."""

    cuda = types.SimpleNamespace(
        Stream=Stream,
        get_current_stream=lambda: None,
        UnownedMemory=lambda address, size, owner, device: owner,
        MemoryPointer=lambda memory, offset: memory,
    )
    empty_pinned = staticmethod(np.empty)

    def __init__(self, build_directory):
        self._build_directory, self._functions = build_directory, {}

    @staticmethod
    def empty(shape, dtype):
        return np.empty(shape, dtype).view(DeviceArray)

    @staticmethod
    def ndarray(shape, dtype, memory):
        return np.ndarray(shape, dtype, memory).view(DeviceArray)

    def _compile_library(self, preamble, functions):
        source = _HOST_PREAMBLE + preamble + functions
        library = self._build_directory / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        if not library.exists():
            command = ["g++", "-x", "c++", "-", "-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", "-o", library]
            subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(str(library))

    def precompile_kernels(self, sources):
        """Compile all elementwise kernels in `sources` with one compiler invocation."""
        keys = [(source["in_params"], source["out_params"], source["operation"]) for source in sources]
        functions = "".join(format_elementwise_function(f"k{index}", *key) for index, key in enumerate(keys))
        library = self._compile_library(sources[0]["preamble"], functions)
        self._functions.update({key: library[f"k{index}"] for index, key in enumerate(keys)})

    def ElementwiseKernel(self, **source):
        key = source["in_params"], source["out_params"], source["operation"]
        if key not in self._functions:
            self.precompile_kernels([source])

        def launch(*arrays):
            *inputs, out = arrays
            assert [x.dtype for x in arrays] == [dtype for dtype, _ in parse_parameters(f"{key[0]},{key[1]}")]
            _call_kernel(self._functions[key], *(np.broadcast_to(x, out.shape).copy() for x in inputs), out, out.size)
            return out

        return launch

    def ReductionKernel(self, preamble, **source):
        function = self._compile_library(preamble, format_reduction_function(**source))[source["name"]]

        def launch(x, axis, keepdims):
            assert keepdims
            out = self.empty([1 if a in axis else n for a, n in enumerate(x.shape)], np.float64)
            rows = np.moveaxis(x, axis, range(x.ndim - len(axis), x.ndim)).copy()
            _call_kernel(function, rows, out, out.size, x.size // out.size)
            return out

        return launch
