"""Layers defined inside `keras.applications`. An `.h5` file does not record the module of a class."""

from batchconv.diagnostics import MissingOp
from batchconv.ir import Node
from batchconv.readers.keras.call import Call
from batchconv.readers.keras.registry import layer


@layer("LayerScale", weights=lambda config: ["gamma"], floats=True)
def layer_scale(c: Call, x: Node, *, init_values: float, projection_dim: int) -> Node:
    return c.b.mul(x, c.get_weight("gamma"))


@layer("StochasticDepth")
def stochastic_depth(c: Call, x: Node, *, drop_path_rate: float) -> Node:
    c.reject_training(drop_path_rate)
    return x


@layer("CustomScaleLayer", floats=True)
def scaled_residual(c: Call, inputs: list[Node], *, scale: float) -> Node:
    if not isinstance(inputs, list) or len(inputs) != 2:
        raise MissingOp("CustomScaleLayer is a custom layer, whose code is not in the file")
    return c.b.add(inputs[0], c.b.mul(inputs[1], scale))
