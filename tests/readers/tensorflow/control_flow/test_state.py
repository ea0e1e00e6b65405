import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats
from tests.readers.tensorflow.control_flow.support import (
    I32,
    assert_calls,
    assert_outputs,
    capture_conversion_error,
    convert_source,
    enter_tf1_graph,
    get_names,
    record_expected_calls,
    save_module,
    save_tf1,
    trace_function,
    v1,
    write_graph,
)

XS = [floats(3, seed=seed) for seed in range(4)]
KEY = "serving_default"


def accumulate(v, x):
    return v.assign_add(x) * 2


def read_then_assign(v, x):
    old = v.read_value()
    v.assign(x)
    return old


def assign_in_branch(v, x):
    tf.cond(x[0] > 0, lambda: v.assign_sub(x), lambda: v.read_value())
    return v + 1


def assign_in_loop(v, x):
    tf.while_loop(lambda i: i < 3, lambda i: [(v.assign(v * 0.5 + x), i + 1)[1]], [0])
    return v.read_value()


def assign_in_call(v, x):
    before = v + x
    tf.function(lambda: v.assign_add(x))()
    return before * v


def scatter_updates(v, x):
    v.scatter_add(tf.IndexedSlices(x[:2], tf.constant([2, 0])))
    v.scatter_nd_update([[1]], x[2:] + v[:1])
    return v.read_value()


@pytest.mark.parametrize(
    "step", [accumulate, read_then_assign, assign_in_branch, assign_in_loop, assign_in_call, scatter_updates]
)
def test_a_written_variable_is_state(tmp_path, step):
    module = tf.Module()
    module.v = tf.Variable([1.0, 2.0, 3.0])
    source = save_module(module, tmp_path, serving_default=trace_function(lambda x: {"y": step(module.v, x)}, x=[3]))
    result = convert_source(source)
    assert result.verification.status == "verified"
    assert_calls(result, record_expected_calls(source, [(KEY, {"x": x}) for x in [*XS, -XS[0]]]))


def swap(a, b, x):
    old = a.read_value()
    a.assign(b)
    b.assign(old)
    return a * x


def shift(a, b, x):
    old = b.read_value()
    b.assign(a)
    a.assign(x)
    return old + 1


def read_before_chained_writes(a, b, x):
    old = a.read_value()
    return tf.tanh(b.assign(a.assign(old + x)) * 2) * old


def read_across_builtin(a, b, x):
    old = a.read_value()
    a.assign(old + x)
    return tf.gather(old, [2, 0, 1]) * b.assign(tf.sin(b) + tf.gather(x, [1, 1, 0])) + old


def assign_same_value(a, b, x):
    total = a + b * 0.5 + x
    a.assign(total)
    b.assign(total)
    return total


@pytest.mark.parametrize("step", [swap, shift, read_before_chained_writes, read_across_builtin, assign_same_value])
def test_reads_before_writes_return_old_values(tmp_path, step):
    module = tf.Module()
    module.a, module.b = tf.Variable([1.0, 2.0, 3.0]), tf.Variable([-4.0, 5.0, 6.0])
    source = save_module(
        module, tmp_path, serving_default=trace_function(lambda x: {"y": step(module.a, module.b, x)}, x=[3])
    )
    assert_calls(convert_source(source, verify=False), record_expected_calls(source, [(KEY, {"x": x}) for x in XS]))


def test_a_variable_that_grows(tmp_path):
    module = tf.Module()
    module.v = tf.Variable(tf.zeros([1, 3]), shape=[None, 3])
    append = trace_function(lambda x: {"y": module.v.assign(tf.concat([module.v, [x]], 0)) + 1}, x=[3])
    source = save_module(module, tmp_path, serving_default=append)
    assert_calls(convert_source(source), record_expected_calls(source, [(KEY, {"x": x}) for x in XS]))


def test_signatures_share_state(tmp_path):
    module = tf.Module()
    module.total = tf.Variable([1.0, 2.0, 3.0])
    add = trace_function(lambda x: {"y": module.total.assign_add(x)}, x=[3])
    source = save_module(module, tmp_path, add=add, peek=trace_function(lambda x: {"y": module.total * x}, x=[3]))
    calls = [(key, {"x": x}) for key, x in zip(["add", "peek", "add", "peek"], XS)]
    assert_calls(convert_source(source), record_expected_calls(source, calls))
    assert convert_source(source, signatures=["peek"]).operators == {"MUL": 1}


def test_unobserved_variable_is_dropped(tmp_path):
    module = tf.Module()
    module.calls = tf.Variable(0)
    source = save_module(
        module, tmp_path, serving_default=trace_function(lambda x: {"y": (module.calls.assign_add(1), x + 1)[1]}, x=[3])
    )
    assert convert_source(source).operators == {"ADD": 1}


def test_an_unsupported_write_is_not_dropped(tmp_path):
    module = tf.Module()
    module.v = tf.Variable([1.0, 2.0, 3.0])

    def apply_gradient(x):
        tf.raw_ops.ResourceApplyGradientDescent(var=module.v.handle, alpha=0.1, delta=x)
        return {"y": module.v + x}

    source = save_module(module, tmp_path, serving_default=trace_function(apply_gradient, x=[3]))
    for options in ({}, {"allow_flex_ops": True}):
        assert "ResourceApplyGradientDescent" in str(capture_conversion_error(source, **options))


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("where", ["plain", "branch", "loop"])
def test_tf1_state(tmp_path, resource, where):
    with enter_tf1_graph(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [3], "x")
        v = v1.Variable([1.0, 2.0, 3.0], use_resource=resource)

        def add_then_forward(value):
            with tf.control_dependencies([v1.assign_add(v, x)]):
                return tf.identity(value)

        if where == "branch":
            update = tf.cond(x[0] > 0, lambda: add_then_forward(x), lambda: x)
        elif where == "loop":
            update = tf.while_loop(lambda i: i < 3, lambda i: add_then_forward(i + 1), [0], parallel_iterations=1)
        else:
            update = add_then_forward(x)
        with tf.control_dependencies(tf.nest.flatten(update)):
            y = v.read_value() * 2
        session.run(v.initializer)
        source = save_tf1(session, tmp_path, {"x": x}, {"y": y})
        calls = [(KEY, {"x": value}, {"y": session.run(y, {x: value})}) for value in [*XS, -XS[0]]]
    assert_calls(convert_source(source), calls)


def test_state_in_a_bare_graph_starts_from_its_initializer(tmp_path):
    with enter_tf1_graph() as graph:
        v = v1.Variable([1.0, 2.0, 3.0], name="v", use_resource=False)
        tf.identity(v1.assign_add(v, v1.placeholder(tf.float32, [3], "x")) * 2, "y")
    result = convert_source(write_graph(graph, tmp_path))
    assert "initializer" in result.warnings[0]
    totals = np.cumsum(XS, 0) + np.float32([1, 2, 3])
    assert_calls(result, [(KEY, {"x": x}, {"y": total * 2}) for x, total in zip(XS, totals)])


@pytest.mark.parametrize("start", ["constant", "placeholder"])
def test_rnn_states_are_never_folded(tmp_path, start):
    with enter_tf1_graph() as graph:
        x = v1.placeholder(tf.float32, [3], "x")
        state = tf.zeros([3], name="state") if start == "constant" else v1.placeholder(tf.float32, [None], "state")
        next_state = tf.negative(tf.exp(state), "next")
        tf.add(next_state, x, "y")
    source, states = write_graph(graph, tmp_path), {"state": "next"}
    result = convert_source(source, rnn_states=states, input_shapes={"state": [3]})
    assert get_names(result.signatures[KEY].inputs) == ["x"]
    calls, value = [], np.zeros(3, "f")
    for x in XS:
        value = -np.exp(value)
        calls.append((KEY, {"x": x}, {"y": value + x}))
    assert_calls(result, calls)
    if start == "placeholder":
        assert "--input-shape" in str(capture_conversion_error(source, rnn_states=states))


def test_rnn_states_by_their_signature_names(tmp_path):
    step = trace_function(lambda x, h: {"y": x * h, "next_h": h + x}, x=[3], h=[3])
    result = convert_source(
        save_module(tf.Module(), tmp_path, serving_default=step), rnn_states={"h": "next_h"}, outputs=["y"]
    )
    totals = np.cumsum([XS[0] * 0, *XS], 0)
    assert_calls(result, [(KEY, {"x": x}, {"y": x * h}) for x, h in zip(XS, totals)])


WORDS, NUMBERS = np.array([b"b", b"", b"cat"], object), np.int64([40, -7, 2**40])


@pytest.mark.parametrize(
    ("keys", "values", "default"),
    [
        (WORDS, NUMBERS, -1),
        (NUMBERS, WORDS, b"?"),
        (WORDS, WORDS[::-1], b"?"),
        (WORDS, floats(3), 0.5),
        (NUMBERS, NUMBERS[::-1], -1),
        (I32([5, 1, 3]), floats(3), 0.5),
    ],
)
def test_tables(tmp_path, keys, values, default):
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)
    dtype = module.table.key_dtype
    find = trace_function(lambda x: {"y": module.table.lookup(x), "size": module.table.size()}, x=([None, 2], dtype))
    source = save_module(
        module,
        tmp_path,
        serving_default=find,
        again=trace_function(lambda x: {"y": module.table[x]}, x=([None, 2], dtype)),
    )
    missing = np.array([b"dog", b"B", b"ca"] if dtype == tf.string else [0, -99, 99], keys.dtype)
    queries = np.concatenate([keys, missing]).reshape(3, 2)
    assert_calls(
        convert_source(source), record_expected_calls(source, [(KEY, {"x": queries}), ("again", {"x": queries[:1]})])
    )


def test_a_mutable_table_is_read_from_the_checkpoint(tmp_path):
    module = tf.Module()
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    module.table.insert(WORDS, NUMBERS)
    source = save_module(
        module, tmp_path, serving_default=trace_function(lambda x: {"y": module.table.lookup(x)}, x=([2], tf.string))
    )
    assert_calls(
        convert_source(source), record_expected_calls(source, [(KEY, {"x": np.array([b"cat", b"dog"], object)})])
    )


def create_vocabulary_table(directory):
    (directory / "words.txt").write_text("one,1.5\r\ntwo,2.5\nthree,-3\n")
    initializer = tf.lookup.TextFileInitializer(str(directory / "words.txt"), tf.string, 0, tf.int64, -1, delimiter=",")
    return tf.lookup.StaticHashTable(initializer, -1)


@pytest.mark.parametrize("nested", [False, True])
def test_unknown_op_with_variable_operand_is_never_dropped(tmp_path, nested):
    module = tf.Module()
    module.state = tf.Variable(np.int64([1, 2, 3]))

    def advance():
        tf.raw_ops.StatefulUniform(resource=module.state.handle, algorithm=np.int64(1), shape=[2])

    def serve(x):
        (tf.function(advance, autograph=False) if nested else advance)()
        return {"y": x + module.state}

    source = save_module(module, tmp_path, serving_default=trace_function(serve, x=([3], tf.int64)))
    assert [problem.origin.op for problem in capture_conversion_error(source).problems] == ["StatefulUniform"]
    assert "not a tensor" in str(capture_conversion_error(source, allow_custom_ops=True))


QUERY_KEYS, EXPECTED_IDS = np.array([b"three", b"four", b"one"], object), np.int64([2, -1, 0])


def test_a_table_from_an_asset(tmp_path):
    module = tf.Module()
    module.table = create_vocabulary_table(tmp_path)
    source = save_module(
        module, tmp_path, serving_default=trace_function(lambda x: {"y": module.table[x]}, x=([3], tf.string))
    )
    (tmp_path / "words.txt").unlink()
    assert_outputs(convert_source(source), {"x": QUERY_KEYS}, {"y": EXPECTED_IDS})
    (source / "assets" / "words.txt").unlink()
    assert "'assets/words.txt' is missing" in str(capture_conversion_error(source))


def test_a_table_from_an_asset_in_tf1(tmp_path):
    with enter_tf1_graph(), v1.Session() as session:
        x = v1.placeholder(tf.string, [3], "x")
        y = create_vocabulary_table(tmp_path).lookup(x)
        assets = v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS)
        source = save_tf1(
            session, tmp_path, {"x": x}, {"y": y}, assets_collection=assets, main_op=v1.tables_initializer()
        )
    (tmp_path / "words.txt").unlink()
    assert_outputs(convert_source(source), {"x": QUERY_KEYS}, {"y": EXPECTED_IDS})


def test_table_file_outside_the_model_directory_is_rejected(tmp_path):
    with enter_tf1_graph() as graph:
        tf.identity(create_vocabulary_table(tmp_path).lookup(v1.placeholder(tf.string, [3], "x")), "y")
    assert_outputs(convert_source(write_graph(graph, tmp_path), outputs=["y"]), {"x": QUERY_KEYS}, {"y": EXPECTED_IDS})
    (tmp_path / "inner").mkdir()
    assert "outside the model's directory" in str(
        capture_conversion_error(write_graph(graph, tmp_path / "inner"), outputs=["y"])
    )
