import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats
from tests.readers.tensorflow.control_flow.support import (
    FORMS,
    I32,
    capture_conversion_error,
    enter_tf1_graph,
    v1,
    write_graph,
)

X, W = floats(2, 3), floats(3, 3, low=-0.5, high=0.5)
DYNAMIC_ROWS = tf.TensorShape([None, 3])


def repeat(n, body, *initial, shapes=None):
    shapes = shapes and [tf.TensorShape([]), *shapes]
    return tf.while_loop(lambda i, *_: i < n, lambda i, *xs: [i + 1, *body(i, *xs)], [0, *initial], shapes)[1:]


LOOPS = {
    "weights": lambda n, x: repeat(n, lambda i, y: [tf.tanh(y @ W)], x),
    "swap": lambda n, x: repeat(n, lambda i, a, b: [b, a], x, x * 2),
    "shift": lambda n, x: repeat(n, lambda i, a, b, c: [a + 1, a, b], x, x * 2, x * 3),
    "one_tensor_twice": lambda n, x: repeat(n, lambda i, a, b: [a + b] * 2, x, -x),
    "captured_as_next": lambda n, x: repeat(n, lambda i, a: [x], x * 5),
    "constant_as_next": lambda n, x: repeat(n, lambda i, a: [tf.constant(7.0)], x[0, 0]),
    "grows_from_empty": lambda n, x: repeat(n, lambda i, a: [tf.concat([a, x[:1]], 0)], x[:0], shapes=[DYNAMIC_ROWS]),
    "doubles": lambda n, x: repeat(n, lambda i, a: [tf.concat([a, a], 0)], x, shapes=[DYNAMIC_ROWS]),
    "shrinks": lambda n, x: repeat(n, lambda i, a: [a[1:]], tf.tile(x, [4, 1]), shapes=[DYNAMIC_ROWS]),
    "nested": lambda n, x: repeat(n, lambda i, a: repeat(i, lambda j, c: [c * 0.5 + x], a), x),
    "cond_inside": lambda n, x: repeat(n, lambda i, a: [tf.cond(i % 2 > 0, lambda: a * x, lambda: a + 1)], x),
    "in_a_row": lambda n, x: repeat(n, lambda i, a: [a + x], *repeat(n, lambda i, a: [a * 2], x)),
    "until_large": lambda n, x: tf.while_loop(lambda a: tf.reduce_sum(a) < 50, lambda a: [a * a + 1], [x]),
}


@pytest.mark.parametrize("form", ["tf1", "graphdef"])
@pytest.mark.parametrize("rows", [2, None])
@pytest.mark.parametrize("name", LOOPS)
def test_while(check, name, rows, form):
    extra_inputs = [(I32(0), X), (I32(1), X), (I32(4), floats(rows or 5, 3))]
    result = check(LOOPS[name], I32(3), X, shapes=[[], [rows, 3]], form=form, also=extra_inputs)
    assert result.verification.status == "verified"


@pytest.mark.parametrize("form", FORMS)
def test_weights_stay_constant_inside_a_loop(check, form):
    weights = np.tile(W, (4, 4))
    result = check(lambda n, x: repeat(n, lambda i, y: [y @ weights], x), I32(2), floats(2, 12), form=form)
    assert result.operators["FULLY_CONNECTED"] == 1


@pytest.mark.parametrize("form", ["tf1", "graphdef"])
def test_unused_loop_values_are_not_computed(check, form):
    def forward(n, x):
        return repeat(n, lambda i, a, b, c: [a + 1, tf.exp(b), tf.math.lgamma(c)], x, x, x)[0]

    assert "EXP" not in check(forward, I32(2), X, form=form).operators


@pytest.mark.parametrize("frames", [True, False])
def test_unsupported_op_inside_a_loop_is_reported(tmp_path, frames):
    with enter_tf1_graph(frames) as graph:
        n, x = v1.placeholder(tf.int32, [], "n"), v1.placeholder(tf.float32, [3, 3], "x")
        results = repeat(n, lambda i, a, b: [a + b, tf.raw_ops.MatrixSquareRoot(input=b)], x, x)
        tf.identity(results[0], "y")
    assert "MatrixSquareRoot" in str(capture_conversion_error(write_graph(graph, tmp_path), outputs=["y"]))


def create_array(size=0, **options):
    return tf.TensorArray(tf.float32, size, clear_after_read=False, **options)


def fill_array(n, item, start):
    return repeat(n, lambda i, accumulator: [accumulator.write(i, item(i))], start)[0]


def create_ragged_array(n, x):
    return fill_array(n, lambda i: x[: i + 1] + tf.cast(i, tf.float32), create_array(n, infer_shape=False))


LISTS = {
    "map": lambda n, x: tf.map_fn(lambda row: row * row, x),
    "scan": lambda n, x: tf.scan(lambda total, row: total + row, x, reverse=True),
    "growing": lambda n, x: fill_array(
        n, lambda i: x * tf.cast(i, tf.float32), create_array(dynamic_size=True)
    ).stack(),
    "size": lambda n, x: fill_array(n, lambda i: x, create_array(dynamic_size=True)).size(),
    "shape_found_while_running": lambda n, x: fill_array(
        n, lambda i: tf.boolean_mask(x, x > 0), create_array(n)
    ).stack(),
    "ragged_concat": lambda n, x: create_ragged_array(n, x).concat(),
    "ragged_read": lambda n, x: [create_ragged_array(n, x).read(0), create_ragged_array(n, x).read(n - 1)],
    "uniform_concat": lambda n, x: fill_array(n, lambda i: x, create_array(n)).concat(),
    "reads_its_own": lambda n, x: repeat(
        n, lambda i, a: [a.write(i + 1, a.read(i) * x)], create_array(n + 1).write(0, x)
    )[0].stack(),
    "written_in_a_branch": lambda n, x: repeat(
        n, lambda i, a: [tf.cond(i > 0, lambda: a.write(i, x[0]), lambda: a)], create_array(n + 1, element_shape=[3])
    )[0].stack(),
    "scatter_gather": lambda n, x: create_array(4, element_shape=[3]).scatter([3, 1], x[:2]).gather([1, 0, n % 2 + 2]),
    "split": lambda n, x: create_array(2, infer_shape=False).split(x, tf.stack([1, tf.shape(x)[0] - 1])).read(1),
    "nested": lambda n, x: tf.map_fn(lambda row: tf.map_fn(lambda v: v * row, row), x),
    "integers": lambda n, x: tf.map_fn(lambda row: tf.argmax(row), x, fn_output_signature=tf.int64),
    "booleans": lambda n, x: tf.map_fn(lambda row: row > 0, x, fn_output_signature=tf.bool),
}


@pytest.mark.parametrize("form", ["tf1", "graphdef"])
@pytest.mark.parametrize("name", LISTS)
def test_tensor_array(check, name, form):
    extra_inputs = [(I32(1), X), (I32(4), floats(5, 3))]
    result = check(LISTS[name], I32(3), floats(4, 3), shapes=[[], [None, 3]], form=form, also=extra_inputs)
    assert result.verification.status == "verified"


def run_after_write(write, action):
    with tf.control_dependencies([write.flow]):
        return action()


def read_after_a_loop(a, x):
    (count,) = tf.while_loop(lambda i: i < 2, lambda i: [run_after_write(a.write(i, x), lambda: i + 1)], [0])
    return a.read(count - 1)


def write_in_function(a, x):
    def write(flow):
        written = tf.raw_ops.TensorArrayWriteV3(handle=a.handle, index=0, value=x, flow_in=flow)
        with tf.control_dependencies([written]):
            return tf.identity(flow)

    flow = tf.function(write, autograph=False)(a.flow)
    return tf.raw_ops.TensorArrayReadV3(handle=a.handle, index=0, flow_in=flow, dtype=tf.float32)


def read_through_one_branch(a, x):
    written = a.write(0, x)
    flow = run_after_write(written, lambda: tf.cond(x[0] > 0, lambda: written.flow, lambda: a.flow))
    return tf.raw_ops.TensorArrayReadV3(handle=a.handle, index=0, flow_in=flow, dtype=tf.float32)


STALE_FLOWS = {
    "one_branch": read_through_one_branch,
    "read": lambda a, x: run_after_write(a.write(0, x), lambda: a.read(0)),
    "size": lambda a, x: run_after_write(a.write(5, x), a.size),
    "parallel_writes": lambda a, x: run_after_write(a.scatter([0], [x]), lambda: a.write(1, x).stack()),
    "through_data": lambda a, x: a.read(tf.cast(a.write(0, x).read(0)[0] > 9, tf.int32)),
    "branch": lambda a, x: run_after_write(a.write(0, x), lambda: tf.cond(x[0] > 0, lambda: a.read(0), lambda: x)),
    "loop": read_after_a_loop,
    "function": write_in_function,
}


@pytest.mark.parametrize("name", STALE_FLOWS)
def test_read_with_stale_flow_is_rejected(tmp_path, name):
    with enter_tf1_graph() as graph:
        empty_array = create_array(2, element_shape=[3], dynamic_size=True)
        tf.identity(STALE_FLOWS[name](empty_array, v1.placeholder(tf.float32, [3], "x")), "y")
    assert "that write's flow" in str(capture_conversion_error(write_graph(graph, tmp_path), outputs=["y"]))


def test_write_to_another_array_is_accepted(check):
    check(
        lambda x: run_after_write(create_array(1).write(0, x), lambda: create_array(1).write(0, x * 2).read(0)),
        X,
        form="tf1",
    )


def test_push_and_pop(check):
    def forward(n, x):
        empty = tf.raw_ops.EmptyTensorList(element_shape=[3], max_num_elements=-1, element_dtype=tf.float32)
        (pushed,) = repeat(n, lambda i, a: [tf.raw_ops.TensorListPushBack(input_handle=a, tensor=x[i % 2])], empty)
        rest, last = tf.raw_ops.TensorListPopBack(input_handle=pushed, element_shape=[3], element_dtype=tf.float32)
        return last, tf.raw_ops.TensorListStack(input_handle=rest, element_shape=[3], element_dtype=tf.float32)

    check(forward, I32(3), X, also=[(I32(2), X)])


@pytest.mark.parametrize("form", FORMS)
def test_an_rnn_of_unknown_batch_and_length_needs_no_padding(check, form):
    def forward(x):
        state = tf.zeros([tf.shape(x)[1], 3])
        return tf.scan(lambda h, item: tf.tanh(h @ W + item), x, state)

    result = check(forward, floats(4, 2, 3), shapes=[[None, None, 3]], form=form, also=[(floats(1, 5, 3),)])
    assert result.operators.keys().isdisjoint({"PAD", "VAR_HANDLE"})


@pytest.mark.parametrize("peephole", [False, True])
@pytest.mark.parametrize("op", ["LSTMBlockCell", "BlockLSTM", "BlockLSTMV2"])
def test_fused_lstm(check, op, peephole):
    weights = {name: floats(4, seed=seed) for seed, name in enumerate(["wci", "wcf", "wco"])}
    weights |= {"w": floats(7, 16), "b": floats(16), "use_peephole": peephole, "cell_clip": 0.8}

    def forward(n, x, cell, hidden):
        sequence = {"x": x[0]} if op == "LSTMBlockCell" else {"x": x, "seq_len_max": n}
        results = getattr(tf.raw_ops, op)(cs_prev=cell, h_prev=hidden, **sequence, **weights)
        return [results.cs, results.h, *(result[:2] for result in results)]

    states = floats(2, 4), floats(2, 4, seed=1)
    check(forward, np.int64(3), floats(5, 2, 3), *states, also=[(np.int64(5), floats(5, 2, 3), *states)])


def test_fused_gru(check):
    weights = {"w_ru": floats(7, 8), "w_c": floats(7, 4), "b_ru": floats(8), "b_c": floats(4)}
    check(lambda x, hidden: list(tf.raw_ops.GRUBlockCell(x=x, h_prev=hidden, **weights)), X, floats(2, 4))
