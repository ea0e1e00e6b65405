"""Lookup tables that are initialized from text files, compared with TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

from tests.readers.tensorflow.control_flow.support import (
    assert_outputs,
    capture_conversion_error,
    convert_source,
    enter_tf1_graph,
    v1,
    write_graph,
)

WHOLE_LINE, LINE_NUMBER = -2, -1
BOM = b"\xef\xbb\xbf"
STRING_QUERIES = np.array([b"a", b"b", b"c", b"a b", b"ab", b" a", b"a\r", BOM + b"a", b"", b"a,1"], object)
INTEGER_QUERIES = np.arange(-2, 16)


def build_lookup_graph(directory, data, key, value, **attributes):
    """Return a graph that looks up `x` in a table of `data`, and its initializer. Columns are (index, dtype)."""
    (directory / "table.txt").write_bytes(data)
    with enter_tf1_graph() as graph:
        table = tf.raw_ops.HashTableV2(key_dtype=key[1], value_dtype=value[1])
        initializer = tf.raw_ops.InitializeTableFromTextFileV2(
            table_handle=table,
            filename=str(directory / "table.txt"),
            key_index=key[0],
            value_index=value[0],
            **attributes,
        )
        default = tf.constant("?" if value[1] == tf.string else -1, value[1])
        keys = v1.placeholder(key[1], [None], "x")
        tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=default, name="y")
    return graph, initializer


@pytest.mark.parametrize(
    ("data", "key", "value", "attributes"),
    [
        (b"7\n3\n10\n", (WHOLE_LINE, tf.int64), (LINE_NUMBER, tf.int64), {"offset": 2}),
        (b"7\n3\n10\n", (LINE_NUMBER, tf.int64), (WHOLE_LINE, tf.int64), {"offset": 2}),
        (b"7\t1\n3\t2147483647\n", (0, tf.int32), (1, tf.int32), {"offset": 2}),
        (b"a\t1.5\nb\t-2e3\n", (0, tf.string), (1, tf.float32), {"offset": 2}),
        (b"a\t0x1.8p1\nb\t 2.5 \nc\t1e50\n", (0, tf.string), (1, tf.float32), {}),
        (b" 7 \n-2\r\n010", (WHOLE_LINE, tf.int64), (LINE_NUMBER, tf.int64), {}),
        (b"b\r\na\rb\r\na\r\r\n\r", (WHOLE_LINE, tf.string), (LINE_NUMBER, tf.int64), {}),
        (BOM + b"a\nb\n", (WHOLE_LINE, tf.string), (LINE_NUMBER, tf.int64), {}),
        (b"a b\n a\na,1\n", (WHOLE_LINE, tf.string), (LINE_NUMBER, tf.int64), {"delimiter": ","}),
        (b"a  1\n  2\nb c 3 4\n", (0, tf.string), (2, tf.int64), {"delimiter": " "}),
        (b"1\xfea\n2\xfeb\n", (0, tf.int64), (1, tf.string), {"delimiter": b"\xfe"}),
        (b"a\nb\nc\n\n", (WHOLE_LINE, tf.string), (LINE_NUMBER, tf.int64), {"vocab_size": 2}),
    ],
)
def test_lookup_matches_tensorflow(tmp_path, data, key, value, attributes):
    graph, initializer = build_lookup_graph(tmp_path, data, key, value, **attributes)
    queries = STRING_QUERIES if key[1] == tf.string else INTEGER_QUERIES.astype(key[1].name)
    with v1.Session(graph=graph) as session:
        session.run(initializer)
        expected = session.run("y:0", {"x:0": queries})
    assert_outputs(
        convert_source(write_graph(graph, tmp_path), outputs=["y"], verify=False), {"x": queries}, {"y": expected}
    )


@pytest.mark.parametrize(
    ("data", "attributes", "message"),
    [
        (BOM + b"1\n", {}, "not int64"),
        (b"1_000\n", {}, "not int64"),
        (b"9223372036854775808\n", {}, "not int64"),
        (b"1\n\n2\n", {}, "line 2"),
        (b"1\n", {"vocab_size": 2}, "vocab_size is 2"),
        (b"1::2\n", {"delimiter": "::"}, "delimiter must be one byte"),
    ],
)
def test_rejects_files_that_tensorflow_rejects(tmp_path, data, attributes, message):
    graph, initializer = build_lookup_graph(tmp_path, data, (0, tf.int64), (LINE_NUMBER, tf.int64), **attributes)
    with v1.Session(graph=graph) as session, pytest.raises(tf.errors.InvalidArgumentError):
        session.run(initializer)
    assert message in str(capture_conversion_error(write_graph(graph, tmp_path), outputs=["y"]))
