"""A small file can describe unbounded work. Such a model converts within 2 GB, and is reported as unverified."""

import pytest

import batchconv
from batchconv.verify import limits, litert_process
from tests.graphs import constant, function, ints, node, placeholder, raw_constant, write
from tests.readers import memory_limit

SAME = {"strides": ints(1, 1, 1, 1), "padding": {"s": b"SAME"}}
TOO_LARGE, TOO_LONG = "the live tensors take more than 1024 MiB", "the estimated work exceeds"


def create_ones(name, *dims):
    return raw_constant(name, dims, float_val=[1])


def build_loop(*body):
    """Return a loop that runs `body` while the maximum element is below 9."""
    test = [constant("axis", 0, "int32"), node("most", "Max", "a", "axis:output:0"), constant("nine", 9)]
    test += [node("less", "Less", "most:output:0", "nine:output:0")]
    functions = {"cond": {"func": {"name": "test"}}, "body": {"func": {"name": "step"}}}
    return [
        placeholder("x", 4),
        node("y", "StatelessWhile", "x", **functions),
        function("test", *test),
        function("step", *body),
    ]


COSTLY = {
    "a window over a constant": (
        [
            create_ones("c", 1, 2, 2, 1),
            node("p", "MaxPool", "c", ksize=ints(1, 9999, 9999, 1), **SAME),
            placeholder("x"),
            node("y", "Mul", "x", "p"),
        ],
        TOO_LONG,
    ),
    "input": ([placeholder("x", 10**5, 10**5), node("y", "Tanh", "x")], "inputs have more than"),
    "broadcast": ([placeholder("x", 10**5, 1), placeholder("z", 10**5), node("y", "AddV2", "x", "z")], TOO_LARGE),
    "fill": ([constant("dims", [2**30, 4], "int32"), placeholder("x"), node("y", "Fill", "dims", "x")], TOO_LARGE),
    "a size from the data": (
        [
            *(placeholder("x", 1), node("e", "Exp", "x"), constant("k", 8e8), node("r", "Mul", "e", "k")),
            *(node("times", "Cast", "r", DstT={"type": 9}), node("y", "Tile", "x", "times")),
        ],
        TOO_LARGE,
    ),
    "patches": (
        [placeholder("x", 1, 999, 999, 1), create_ones("w", 99, 99, 1, 1), node("y", "Conv2D", "x", "w", **SAME)],
        TOO_LARGE,
    ),
    "window": (
        [placeholder("x", 1, 4, 4, 1), node("y", "MaxPool", "x", ksize=ints(1, 9999, 9999, 1), **SAME)],
        TOO_LONG,
    ),
}


@pytest.mark.parametrize("name", COSTLY)
def test_costly_model_converts_and_is_only_loaded(tmp_path, name):
    nodes, reason = COSTLY[name]
    status, message = memory_limit.run_cli("convert", write(tmp_path / "m.pb", *nodes), "-o", tmp_path / "m.tflite")
    assert status == 0 and "loaded but not verified" in message and reason in message, message


def get_verification_note(tmp_path, *nodes):
    verification = batchconv.convert(write(tmp_path / "m.pb", *nodes), tmp_path / "m.tflite").verification
    assert verification.status == "loaded"
    return verification.note


def test_infinite_loop_reaches_the_work_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WORK", 1e8)
    assert TOO_LONG in get_verification_note(tmp_path, *build_loop(node("s", "Sin", "a")))


def test_a_loop_that_doubles_its_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LIVE_BYTES", 1 << 20)
    body = constant("axis", 0, "int32"), node("twice", "ConcatV2", "a", "a", "axis:output:0")
    assert "take more than 1 MiB" in get_verification_note(tmp_path, *build_loop(*body))


def test_only_the_tensors_that_are_still_needed_count(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LIVE_BYTES", 1 << 20)
    chain = [placeholder("s0", 1 << 16), *(node(f"s{n + 1}", "Sin", f"s{n}") for n in range(9))]
    assert batchconv.convert(write(tmp_path / "m.pb", *chain), tmp_path / "m.tflite").verification.status == "verified"
    assert "take more than 1 MiB" in get_verification_note(
        tmp_path, *chain, node("y", "AddN", *(f"s{n}" for n in range(9, -1, -1)))
    )


def test_timeout_is_reported(tmp_path, monkeypatch):
    clock = iter(range(0, 10**6, 200))
    monkeypatch.setattr("batchconv.interpreter.limits.time", type("Clock", (), {"monotonic": clock.__next__}))
    assert "takes more than 120 s" in get_verification_note(tmp_path, placeholder("x", 2), node("y", "Sin", "x"))


def test_litert_allocation_failure_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RUNTIME_BYTES", 100 << 20)
    monkeypatch.setattr(litert_process, "_local", type(litert_process._local)())
    nodes = placeholder("x", 6000, 1), placeholder("z", 6000), node("y", "AddV2", "x", "z")
    assert "not enough memory" in get_verification_note(tmp_path, *nodes)
