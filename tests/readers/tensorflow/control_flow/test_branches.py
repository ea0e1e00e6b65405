import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats, run_litert
from tests.readers.tensorflow.control_flow.support import (
    FORMS,
    I32,
    assert_outputs,
    capture_conversion_error,
    convert_source,
    enter_tf1_graph,
    v1,
    write_graph,
)

X = floats(2, 3)

BRANCHES = {
    "computed": (lambda x: x * 2, lambda x: x - 1),
    "operand_and_constant": (lambda x: x, lambda x: tf.ones([2, 3])),
    "one_tensor_twice": (lambda x: [x + 1] * 2, lambda x: [x, x]),
    "different_shapes": (lambda x: x[:1], lambda x: tf.concat([x, x], 0)),
    "shapes_alone": (lambda x: tf.shape(x), lambda x: tf.shape(x) * 2),
    "shared_work": (lambda x: [tf.exp(x) + 1, tf.exp(x)], lambda x: [-x, x * x]),
    "nested": (lambda x: tf.cond(x[0, 0] > 0, lambda: x * 3, lambda: x * 4), lambda x: x),
    "loop_inside": (lambda x: tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + x), [0, x])[1], lambda x: x),
}


@pytest.mark.parametrize("form", ["tf1", "graphdef"])
@pytest.mark.parametrize("name", BRANCHES)
def test_cond(check, name, form):
    then, otherwise = BRANCHES[name]
    extra_inputs = [(np.False_, X), (np.True_, -floats(4, 3)), (np.False_, floats(4, 3)), (np.True_, -X)]
    result = check(
        lambda p, x: tf.cond(p, lambda: then(x), lambda: otherwise(x)),
        *(True, X),
        shapes=[[], [None, 3]],
        form=form,
        also=extra_inputs,
    )
    assert result.operators["IF"] >= 1
    assert result.verification.status == "verified"


@pytest.mark.parametrize("form", FORMS)
def test_only_the_chosen_branch_runs(check, form):
    def gather_if_in_range(x, i):
        return tf.cond(i < 2, lambda: tf.gather(x, i), lambda: x[0] * 0)

    check(gather_if_in_range, X, I32(1), form=form, also=[(X, I32(7))])


@pytest.mark.parametrize("form", ["tf1", "graphdef"])
def test_branch_valid_only_for_the_shapes_that_select_it(check, form):
    def reshape_if_two_rows(x):
        return tf.cond(tf.equal(tf.shape(x)[0], 2), lambda: tf.reshape(x, [6]) + floats(6), lambda: x[0] * 2)

    check(reshape_if_two_rows, X, shapes=[[None, 3]], form=form, also=[(floats(5, 3),), (floats(1, 3),)])


@pytest.mark.parametrize("form", FORMS)
def test_consecutive_conditionals_on_one_predicate(check, form):
    def apply_conditionals(p, x):
        y = tf.cond(p, lambda: x + 1, lambda: x - 1) * 2
        return tf.cond(p, lambda: y * x, lambda: tf.cond(p, lambda: y, lambda: y - x))

    check(apply_conditionals, True, X, form=form, also=[(np.False_, X)])


@pytest.mark.parametrize("form", ["tf1", "graphdef"])
def test_switch_case(check, form):
    def choose(i, x):
        return tf.switch_case(i, [lambda k=k: x * k for k in range(5)])

    check(choose, I32(0), X, form=form, also=[(I32(i), X) for i in (-1, 1, 2, 3, 4, 9)])


@pytest.mark.parametrize("form", ["tf1", "graphdef"])
def test_dead_branch_may_contain_unsupported_ops(check, form):
    def forward(x):
        training = v1.placeholder_with_default(False, [])
        return tf.cond(training, lambda: tf.strings.to_number(tf.as_string(x)), lambda: x + 1)

    assert check(forward, X, form=form).operators == {"ADD": 1}


@pytest.mark.parametrize("form", FORMS)
def test_assertions_are_dropped(check, form):
    def forward(x):
        with tf.control_dependencies(
            [tf.debugging.assert_less(x, 9.0), tf.print(x[:0, :0], output_stream="file:///dev/null")]
        ):
            return x + 1

    assert check(forward, X, form=form).operators == {"ADD": 1}


def test_merge_returns_value_index(check):
    def forward(p, x):
        if_false, if_true = tf.raw_ops.Switch(data=x, pred=p)
        return list(tf.raw_ops.Merge(inputs=[if_true * 2, if_false + 1]))

    check(forward, True, X, form="tf1", also=[(np.False_, X)])


def test_a_graph_stripped_of_control_edges(tmp_path):
    with enter_tf1_graph() as graph:
        p, x = v1.placeholder(tf.bool, [], "p"), v1.placeholder(tf.float32, [2, 3], "x")
        tf.identity(tf.cond(p, lambda: tf.ones([2, 3]), lambda: x * 2), "y")
    definition = graph.as_graph_def()
    for node in definition.node:
        node.input[:] = [name for name in node.input if name[0] != "^"]
    result = convert_source(write_graph(definition, tmp_path), outputs=["y"])
    assert_outputs(result, {"p": True, "x": X}, {"y": np.ones_like(X)})
    assert_outputs(result, {"p": False, "x": X}, {"y": X * 2})


def test_merge_without_switch_is_rejected(tmp_path):
    with enter_tf1_graph() as graph:
        x = v1.placeholder(tf.float32, [2], "x")
        tf.raw_ops.Merge(inputs=[x + 1, x - 1], name="y")
    assert "well-formed" in str(capture_conversion_error(write_graph(graph, tmp_path)))


def test_branches_of_different_rank_give_unknown_rank(check):
    def forward(p, x):
        return tf.cond(p, lambda: x[0], lambda: x) + 1

    result = check(forward, True, X, also=[(np.False_, X)])
    assert result.signatures["serving_default"].outputs[0].shape is None


@pytest.mark.parametrize("shape", [[2, 3], [None, 3]])
@pytest.mark.parametrize("style", ["floor", "compare"])
def test_dropout_with_zero_rate_emits_no_random_op(check, style, shape):
    def forward(x):
        keep = v1.placeholder_with_default(1.0, [])
        if style == "floor":
            return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x))) + 1
        return tf.nn.dropout(x, 1 - keep) + 1

    result = check(forward, X, shapes=[shape], tolerance=0)
    assert result.operators == {"ADD": 1}
    assert result.verification.status == "verified"


def test_dropout_with_a_fed_rate(check):
    result = check(lambda x, keep: x * tf.floor(keep + tf.random.uniform([64, 64])), floats(64, 64), np.float32(1))
    keep_mask = run_litert(result.output, {"x0": np.ones((64, 64), "f"), "x1": np.array(0.25, "f")})["y0"]
    assert 0.2 < keep_mask.mean() < 0.3


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda: tf.random.normal([4000], 1, 2, seed=1), 1, 2),
        (lambda: tf.random.uniform([4000], 2, 6, tf.int32, seed=1), 3.5, 1.118),
        (lambda: tf.random.categorical(tf.math.log([[0.25, 0.75]]), 4000, seed=1), 0.75, 0.433),
    ],
)
def test_random_numbers(tmp_path, draw, mean, deviation):
    with enter_tf1_graph() as graph:
        tf.add(tf.cast(draw(), tf.float32), v1.placeholder(tf.float32, [], "x"), "y")
    result = convert_source(write_graph(graph, tmp_path))
    values = run_litert(result.output, {"x": np.zeros((), "f")})["y"]
    assert (values.mean(), values.std()) == pytest.approx((mean, deviation), rel=0.1)
    assert result.verification.status == "verified"


def test_a_switch_fixed_by_the_user(tmp_path):
    with enter_tf1_graph() as graph:
        training, x = v1.placeholder(tf.bool, None, "training"), v1.placeholder(tf.float32, [2, 3], "x")
        tf.identity(tf.cond(training, lambda: tf.nn.dropout(x, 0.5), lambda: x + 1), "y")
    source = write_graph(graph, tmp_path)
    result = convert_source(source, constants={"training": False})
    assert result.operators == {"ADD": 1}
    assert_outputs(result, {"x": X}, {"y": X + 1})
    assert "is not a value for bool" in str(capture_conversion_error(source, constants={"training": 0.5}))
    assert "Did you mean 'training'" in str(capture_conversion_error(source, constants={"trainin": False}))
