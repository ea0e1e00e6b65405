"""Full-size float graphs with random weights. They need only the builder, so they run without TensorFlow."""

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Graph, TensorType
from batchconv.ir.types import F32, I32
from batchconv.ops.convolution import Conv2D, DepthwiseConv2D, MaxPool2D
from batchconv.ops.elementwise import RELU, RELU6, RSQRT, Gelu
from batchconv.ops.linear import BatchMatMul, FullyConnected, Softmax
from batchconv.ops.reduce import MEAN
from batchconv.ops.windows import Padding


class NetworkBuilder(Builder):
    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)

    def create_weights(self, *shape, fan_in):
        return self.const(self.random.standard_normal(shape, F32) * F32.type(fan_in**-0.5))

    def conv(self, x, channels, size=1, stride=1, activation=None):
        weights = self.create_weights(channels, size, size, x.shape[3], fan_in=size * size * x.shape[3])
        op = Conv2D((stride, stride), padding=Padding.SAME, activation=activation)
        return self.emit(op, x, weights, self.create_weights(channels, fan_in=100))

    def depthwise(self, x, stride):
        op = DepthwiseConv2D((stride, stride), padding=Padding.SAME, activation=RELU6)
        return self.emit(
            op, x, self.create_weights(1, 3, 3, x.shape[3], fan_in=4), self.create_weights(x.shape[3], fan_in=100)
        )

    def dense(self, x, width):
        weights = self.create_weights(width, x.shape[-1], fan_in=x.shape[-1])
        return self.emit(FullyConnected(keep_dims=True), x, weights, self.create_weights(width, fan_in=100))

    def normalize(self, x):
        centred = self.sub(x, self.reduce(MEAN, x, [2], keep_dims=True))
        variance = self.reduce(MEAN, self.mul(centred, centred), [2], keep_dims=True)
        return self.mul(centred, self.emit(RSQRT, self.add(variance, 1e-6)))

    def build_classifier(self, image, x):
        return Graph({"x": image}, {"y": self.dense(self.reduce(MEAN, x, [1, 2]), 1000)})


def build_resnet50():
    b = NetworkBuilder()
    image = b.input(TensorType(F32, (1, 224, 224, 3)))
    x = b.emit(MaxPool2D((3, 3), (2, 2), Padding.SAME), b.conv(image, 64, 7, 2, RELU))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if width > 64 and not block else 1
            y = b.conv(b.conv(b.conv(x, width, 1, stride, RELU), width, 3, 1, RELU), 4 * width)
            x = b.emit(RELU, b.add(y, x if block else b.conv(x, 4 * width, 1, stride)))
    return b.build_classifier(image, x)


def build_mobilenet_v2():
    b = NetworkBuilder()
    image = b.input(TensorType(F32, (1, 224, 224, 3)))
    x = b.conv(b.depthwise(b.conv(image, 32, 3, 2, RELU6), 1), 16)
    for width, blocks, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for block in range(blocks):
            y = b.conv(b.depthwise(b.conv(x, 6 * x.shape[3], activation=RELU6), 1 if block else stride), width)
            x = b.add(x, y) if block else y
    return b.build_classifier(image, b.conv(x, 1280, activation=RELU6))


def build_bert_base():
    b = NetworkBuilder()
    tokens = b.input(TensorType(I32, (1, 128)))
    x = b.normalize(b.gather(b.create_weights(30522, 768, fan_in=1), tokens))
    for _ in range(12):
        q, k, v = (b.transpose(b.reshape(b.dense(x, 768), [1, 128, 12, 64]), [0, 2, 1, 3]) for _ in range(3))
        attention = b.emit(Softmax(1 / 8), b.emit(BatchMatMul(transpose_y=True), q, k))
        mixed = b.reshape(b.transpose(b.emit(BatchMatMul(), attention, v), [0, 2, 1, 3]), [1, 128, 768])
        x = b.normalize(b.add(x, b.dense(mixed, 768)))
        x = b.normalize(b.add(x, b.dense(b.emit(Gelu(), b.dense(x, 3072)), 768)))
    return Graph({"x": tokens}, {"y": x})


def generate_samples(graph, count):
    node, random = graph.inputs["x"], np.random.default_rng(1)
    return [
        [(random.random(node.shape) * (30522 if node.dtype == I32 else 1)).astype(node.dtype)] for _ in range(count)
    ]


NETWORKS = {"MobileNetV2": build_mobilenet_v2, "ResNet-50": build_resnet50, "BERT-base": build_bert_base}
