"""Matrix products, softmax and normalization."""

from batchconv.builder import Builder
from batchconv.decompositions.complex_numbers import conjugate
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.elementwise import RSQRT, SQUARED_DIFFERENCE
from batchconv.ops.linear import BatchMatMul, LocalResponseNormalization, LogSoftmax, Softmax
from batchconv.ops.reduce import MEAN
from batchconv.readers.tensorflow.importers.layout import is_channels_first
from batchconv.readers.tensorflow.registry import importer


@importer("BiasAdd", "BiasAddV1")
def bias_add(b: Builder, x: Node, bias: Node, *, data_format: str = "NHWC") -> Node:
    return b.apply_channels_last(x, is_channels_first(data_format), lambda x: b.add(x, bias))


@importer("MatMul")
def matmul(b: Builder, x: Node, y: Node, *, transpose_a: bool = False, transpose_b: bool = False) -> Node:
    return b.emit(BatchMatMul(transpose_a, transpose_b), x, y)


@importer("SparseMatMul")
def sparse_matmul(b: Builder, x: Node, y: Node, *, transpose_a: bool = False, transpose_b: bool = False) -> Node:
    return b.emit(BatchMatMul(transpose_a, transpose_b), b.cast(x, F32), b.cast(y, F32))


@importer("BatchMatMul", "BatchMatMulV2")
def batch_matmul(b: Builder, x: Node, y: Node, *, adj_x: bool = False, adj_y: bool = False) -> Node:
    return b.emit(BatchMatMul(adj_x, adj_y), conjugate(b, x) if adj_x else x, conjugate(b, y) if adj_y else y)


@importer("Softmax")
def softmax(b: Builder, x: Node) -> Node:
    return b.emit(Softmax(), x)


@importer("LogSoftmax")
def log_softmax(b: Builder, x: Node) -> Node:
    return b.emit(LogSoftmax(), x)


@importer("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", outputs=("y", "batch_mean", "batch_variance"))
def batch_norm(
    b: Builder,
    x: Node,
    scale: Node,
    offset: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> list[Node]:
    statistics = [mean, variance]

    def normalize(x: Node) -> Node:
        if not is_training:
            gain = b.mul(scale, b.emit(RSQRT, b.add(variance, epsilon)))
            return b.add(b.mul(x, gain), b.sub(offset, b.mul(mean, gain)))
        axes = range(x.rank - 1)
        batch_mean = b.reduce(MEAN, x, axes)
        batch_variance = b.reduce(MEAN, b.emit(SQUARED_DIFFERENCE, x, batch_mean), axes)
        count = b.cast(b.to_scalar(b.multiply_sizes(b.get_dims(x)[:-1])), F32)
        for index, updated in enumerate(
            [batch_mean, b.mul(batch_variance, b.div(count, b.maximum(b.sub(count, 1), 1)))]
        ):
            if exponential_avg_factor != 1:
                updated = b.add(
                    b.mul(statistics[index], 1 - exponential_avg_factor), b.mul(updated, exponential_avg_factor)
                )
            statistics[index] = updated
        return b.add(b.mul(b.sub(x, batch_mean), b.mul(scale, b.emit(RSQRT, b.add(batch_variance, epsilon)))), offset)

    y = b.apply_channels_last(b.cast(x, scale.dtype), is_channels_first(data_format), normalize)
    return [b.cast(y, x.dtype), *statistics]


@importer("BatchNormWithGlobalNormalization")
def global_batch_norm(
    b: Builder,
    x: Node,
    mean: Node,
    variance: Node,
    offset: Node,
    scale: Node,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Node:
    scale = scale if scale_after_normalization else b.const(1, x.dtype)
    return batch_norm(b, x, scale, offset, mean, variance, epsilon=variance_epsilon, is_training=False)[0]


@importer("LRN")
def local_response_normalization(
    b: Builder, x: Node, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Node:
    return b.emit(LocalResponseNormalization(depth_radius, bias, alpha, beta), x)
