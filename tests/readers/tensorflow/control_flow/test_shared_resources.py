"""Variables and tables are identified by container and shared_name, as in TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

from tests.readers.tensorflow.control_flow.support import (
    assert_calls,
    convert_source,
    enter_tf1_graph,
    record_expected_calls,
    save_module,
    save_tf1,
    trace_function,
    v1,
    write_graph,
)

KEY = "serving_default"
FEEDS = [{"x": np.float32([1, 2])}, {"x": np.float32([30, 40])}]
raw_ops = tf.raw_ops


def assert_matches_session(session, source, feeds=FEEDS, **options):
    calls = [(KEY, feed, {"y": session.run("y:0", {"x:0": feed["x"]})}) for feed in feeds]
    assert_calls(convert_source(source, verify=False, **options), calls)


def create_handle(**attributes):
    return raw_ops.VarHandleOp(dtype=tf.float32, shape=[2], **attributes)


def read_handle(handle):
    return raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"shared_name": "v"}, {"shared_name": "v"}),
        ({"shared_name": "v"}, {"shared_name": "w"}),
        ({"shared_name": "v", "container": "a"}, {"shared_name": "v", "container": "b"}),
        ({"shared_name": "v"}, {"shared_name": "v", "container": "localhost"}),
        ({}, {}),
    ],
)
def test_write_is_visible_only_through_handles_with_the_same_key(tmp_path, first, second):
    with enter_tf1_graph() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, [2], "x")
        handles = create_handle(name="first", **first), create_handle(name="second", **second)
        for handle in handles:
            session.run(raw_ops.AssignVariableOp(resource=handle, value=[5.0, 6.0], name=f"{handle.op.name}/Assign"))
        with tf.control_dependencies([raw_ops.AssignVariableOp(resource=handles[1], value=x)]):
            update = raw_ops.AssignAddVariableOp(resource=handles[0], value=x)
        with tf.control_dependencies([update]):
            tf.identity(read_handle(handles[1]), "y")
        assert_matches_session(session, write_graph(graph, tmp_path), inputs=["x"], outputs=["y"])


@pytest.mark.parametrize("in_function", [False, True])
def test_alias_of_a_resource_variable_starts_from_the_checkpoint(tmp_path, in_function):
    def accumulate(x):
        return raw_ops.AssignAddVariableOp(resource=create_handle(shared_name="total"), value=x)

    with enter_tf1_graph(frames=False), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2], "x")
        update = tf.function(lambda x: (accumulate(x), x)[1], autograph=False)(x) if in_function else accumulate(x)
        total = v1.Variable([5.0, 6.0], name="total", use_resource=True)
        session.run(total.assign([7.0, 8.0]))
        with tf.control_dependencies([update]):
            y = tf.identity(read_handle(total.handle), "y")
        assert_matches_session(session, save_tf1(session, tmp_path, {"x": x}, {"y": y}))


def test_reference_variable_defaults_to_its_node_name(tmp_path):
    with enter_tf1_graph(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2], "x")
        alias = raw_ops.VariableV2(shape=[2], dtype=tf.float32, shared_name="total")
        total = v1.Variable([5.0, 6.0], name="total", use_resource=False)
        session.run(total.initializer)
        with tf.control_dependencies([v1.assign_add(alias, x)]):
            y = tf.add(total._ref(), x, "y")
        assert_matches_session(session, save_tf1(session, tmp_path, {"x": x}, {"y": y}))


def test_tf2_variables_with_the_same_name_are_distinct(tmp_path):
    module = tf.Module()
    module.first, module.second = tf.Variable([1.0, 2.0], name="v"), tf.Variable([3.0, 4.0], name="v")
    function = trace_function(lambda x: {"y": module.first.assign_add(x) * module.second}, x=[2])
    source = save_module(module, tmp_path, serving_default=function)
    assert_calls(convert_source(source, verify=False), record_expected_calls(source, [(KEY, feed) for feed in FEEDS]))


def create_table(op=raw_ops.HashTableV2, **attributes):
    return op(key_dtype=tf.int64, value_dtype=tf.int64, **attributes)


def fill_table(table, values):
    return raw_ops.LookupTableImportV2(table_handle=table, keys=np.int64([1, 2]), values=np.int64(values))


def find_keys(table, keys):
    return raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=np.int64(-1))


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ({"shared_name": "t"}, {"shared_name": "t"}, True),
        ({"name": "t", "use_node_name_sharing": True}, {"shared_name": "t"}, True),
        ({"name": "t"}, {"shared_name": "t"}, False),
        ({"shared_name": "t", "container": "a"}, {"shared_name": "t", "container": "b"}, False),
        ({}, {}, False),
    ],
)
def test_tables_are_shared_only_with_the_same_key(tmp_path, first, second, is_shared):
    with enter_tf1_graph() as graph, v1.Session() as session:
        x = v1.placeholder(tf.int64, [3], "x")
        tables = create_table(**first), create_table(**second)
        initializers = [fill_table(tables[0], [10, 20]), *([] if is_shared else [fill_table(tables[1], [300, 400])])]
        tf.add(find_keys(tables[0], x), find_keys(tables[1], x), "y")
        session.run(initializers)
        assert_matches_session(
            session, write_graph(graph, tmp_path), [{"x": np.int64([2, 1, 0])}], inputs=["x"], outputs=["y"]
        )


def test_alias_of_a_mutable_table_is_read_from_the_checkpoint(tmp_path):
    with enter_tf1_graph(), v1.Session() as session:
        x = v1.placeholder(tf.int64, [3], "x")
        y = tf.identity(find_keys(create_table(raw_ops.MutableHashTableV2, shared_name="t"), x), "y")
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1, name="t")
        assert table.resource_handle.op.name == "t"
        session.run(table.insert(np.int64([1, 2]), np.int64([10, 20])))
        source = save_tf1(session, tmp_path, {"x": x}, {"y": y})
        assert_matches_session(session, source, [{"x": np.int64([2, 1, 0])}])
