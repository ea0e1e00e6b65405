"""Mutation fuzzer: a corrupted file must either convert or be rejected with `ConversionError`.

`python -m tests.readers.fuzzing TARGET CPU_SECONDS [MODEL ...]` runs for longer than the tests do, within 2 GB.
Each distinct failure is printed with its seed, and its input file is retained.
"""

import collections
import copy
import faulthandler
import itertools
import json
import random
import re
import resource
import shutil
import signal
import struct
import sys
import tempfile
import time
import traceback
import zipfile
from functools import partial
from pathlib import Path

import cramjam
import h5py
import numpy as np
from fastcrc import crc32
from google.protobuf.descriptor import FieldDescriptor

import batchconv
from batchconv.readers.tensorflow import bundle, wire
from batchconv.readers.tensorflow import messages_pb2 as pb
from tests.readers.tflite.model_builder import TFLiteModelBuilder, parse_model, write_mixed_op_model

ZOO = Path(__file__).parents[2] / "examples" / "zoo"
_NUMBERS = [0, 1, -1, 2, 3, -2, 4, 7, 9, 255, 2**16, 10**6, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
_FLOATS = [0.0, -1.0, 0.5, 1e-40, 3e38, float("inf"), float("nan")]
_TIMEOUT_SECONDS = 10


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        position, kind = rng.randrange(len(data)), rng.random()
        if kind < 0.85:
            data[position] = rng.choice([rng.randrange(256), data[position] ^ 1 << rng.randrange(8), 0, 0x7F, 0xFF])
        else:
            data[position : position + rng.randrange(1, 9)] = rng.choice(
                [b"\0", b"\xff" * 9 + b"\x01", rng.randbytes(4)]
            )
    return bytes(data[: rng.randrange(1, len(data) + 1)] if rng.random() < 0.05 else data)


def _iterate_fields(tree, path=""):
    """Yield the field path, container and key of each value in a `tree` of messages, schema objects or JSON."""
    if hasattr(tree, "ListFields"):
        keys = [field.name for field, _ in tree.ListFields()]
        keys += [
            f.name for f in tree.DESCRIPTOR.fields if f.type != FieldDescriptor.TYPE_MESSAGE and not f.has_presence
        ]
    elif hasattr(tree, "Pack"):
        keys = list(vars(tree))
    elif hasattr(tree, "keys"):
        keys = sorted(tree.keys())
    else:
        keys = range(min(len(tree), 4 if isinstance(tree, np.ndarray) else 400)) if _is_list(tree) else ()
    for key in keys:
        field_path = path if isinstance(key, int) else f"{path.rpartition('.')[2]}.{key}"
        yield field_path, tree, key
        yield from _iterate_fields(_get_value(tree, key), field_path)


def _is_list(value):
    return hasattr(value, "__len__") and not isinstance(value, str | bytes) and not hasattr(value, "keys")


def _get_value(container, key):
    return container[key] if hasattr(container, "__getitem__") else getattr(container, key)


def _copy_container(value):
    return copy.deepcopy(value) if isinstance(value, dict | list) else value


def mutate(tree, rng, extra_values=()):
    """Mutate a few values of `tree`. Field paths are sampled uniformly, so that rare fields are covered."""
    kinds = collections.defaultdict(list)
    for field_path, container, key in _iterate_fields(tree):
        kinds[field_path].append((container, key))
    for _ in range(rng.choice([1, 1, 2, 4])):
        locations = rng.choice(list(kinds.values()))
        container, key = rng.choice(locations)
        try:
            old, new, kind = _get_value(container, key), _get_value(*rng.choice(locations)), rng.random()
            if kind < 0.15 and hasattr(container, "__delitem__"):
                del container[key]
                continue
            if kind < 0.25 and hasattr(container, "append"):
                container.append(_copy_container(new))
                continue
            if kind < 0.4 and extra_values:
                new = rng.choice(extra_values)
            elif isinstance(old, bool):
                new = not old
            elif isinstance(old, int | np.integer) and kind < 0.85:
                new = rng.choice([rng.choice(_NUMBERS), int(old) + rng.choice([-1, 1]), rng.randrange(24)])
            elif isinstance(old, float | np.floating):
                new = rng.choice(_FLOATS)
            elif isinstance(old, str) and kind < 0.6:
                new = rng.choice(["", old + ":1", "^" + old, old[:-1], old + ":x:9"])
            elif isinstance(old, bytes) and old:
                new = mutate_bytes(old, rng)
            if hasattr(old, "CopyFrom"):
                old.ParseFromString(new.SerializeToString() if kind < 0.8 else b"")
            elif hasattr(container, "__setitem__"):
                container[key] = _copy_container(new)
            else:
                setattr(container, key, new)
        except (LookupError, ValueError, TypeError, AttributeError, OverflowError):  # the field rejects the value
            continue


def _get_graph_file(model):
    return next(model.glob("saved_model.pb*")) if model.is_dir() else model


def _rewrite(path, transform):
    path.write_bytes(transform(path.read_bytes()))


def mutate_wire(model, rng):
    _rewrite(_get_graph_file(model), lambda data: mutate_bytes(data, rng))


def mutate_graph(model, rng):
    """Write a well-formed file with invalid ops, edges, functions, signatures, attributes or small constants."""
    from batchconv.readers.tensorflow.graph_importer import IMPORTERS

    kind = pb.SavedModel if model.is_dir() else pb.MetaGraphDef if model.suffix == ".meta" else pb.GraphDef
    message = kind.FromString(_get_graph_file(model).read_bytes())
    graph = message if kind is pb.GraphDef else (message.meta_graphs[0] if model.is_dir() else message).graph_def
    nodes = rng.choice([graph.node, graph.node, *(function.node_def for function in graph.library.function)])
    if (choice := rng.random()) < 0.2 and nodes:
        rng.choice(nodes).op = rng.choice(sorted(IMPORTERS))
    else:
        mutate(rng.choice(nodes) if choice < 0.6 and nodes else message, rng)
    _get_graph_file(model).write_bytes(message.SerializeToString())


def mutate_text(model, rng):
    tokens = re.findall(r'"(?:[^"\\]|\\.)*"|[\w.+-]+|\s+|.', _get_graph_file(model).read_text())
    for _ in range(rng.choice([1, 1, 3])):
        position = rng.randrange(len(tokens))
        unusual_token = rng.choice(
            [*map(str, _NUMBERS + _FLOATS), *"{}[]<>:;,\"'\\#\0é", "", "[a.b/c]", '"\\xff"', '"\\U99999999"']
        )
        tokens[position] = rng.choice(
            [unusual_token, rng.choice(tokens), "".join(tokens[position : position + 6]) * rng.choice([2, 2000])]
        )
    _get_graph_file(model).write_bytes("".join(tokens).encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])))


def encode_block(pairs):
    entries = [b"\0" + _encode_varint(len(key)) + _encode_varint(len(value)) + key + value for key, value in pairs]
    return b"".join(entries) + struct.pack("<II", 0, 1)


def encode_table(block, transform_index_block=bytes):
    """Encode an index table with the single `block`, whose last byte is its compression type."""
    top = transform_index_block(encode_block([(b"", b"\0" + _encode_varint(len(block) - 1))]) + b"\0")
    block, top = (part + struct.pack("<I", bundle._mask_crc(crc32.iscsi(part))) for part in (block, top))
    footer = b"\0\0" + _encode_varint(len(block)) + _encode_varint(len(top) - 5)
    return block + top + footer.ljust(40, b"\0") + bundle._MAGIC


def _encode_varint(number):
    return pb.BundleHeader(num_shards=number).SerializeToString()[1:] or b"\0"


def mutate_bundle(model, rng):
    """Corrupt entries, blocks or shards of the variables of `model`, with recomputed block checksums."""
    index = next((model if model.is_dir() else model.parent).rglob("*.index"))
    stored, kind = bundle.read_table(index.read_bytes()), rng.randrange(10)
    if kind == 0:
        _rewrite(index, lambda data: mutate_bytes(data, rng))
        return
    entries = {key: (pb.BundleEntry if key else pb.BundleHeader).FromString(value) for key, value in stored.items()}
    if kind == 1:
        shard = rng.choice(sorted(index.parent.glob("*.data-*")))
        _rewrite(shard, lambda data: mutate_bytes(data, rng))
    elif kind > 4:
        mutate(rng.choice([list(entries.values()), rng.choice(list(entries.values()))]), rng)
    block = encode_block([(key, entry.SerializeToString()) for key, entry in entries.items()])
    block = bytes(cramjam.snappy.compress_raw(block)) + b"\1" if rng.random() < 0.3 else block + b"\0"
    transform = partial(mutate_bytes, rng=rng)
    index.write_bytes(encode_table(transform(block) if kind in (2, 3) else block, transform if kind == 4 else bytes))


def mutate_tflite(model, rng):
    if rng.random() < 0.3:
        return mutate_wire(model, rng)
    model_builder = TFLiteModelBuilder()
    model_builder.model = parse_model(model)
    for _, container, key in list(_iterate_fields(model_builder.model)):
        if isinstance(value := _get_value(container, key), np.ndarray):
            setattr(container, key, value.copy() if key == "data" or value.dtype.kind == "f" else value.tolist())
    mutate(model_builder.model, rng)
    try:
        model_builder.save(model)
    # the model cannot be serialized
    except (TypeError, AttributeError, ValueError, OverflowError, LookupError, AssertionError):
        mutate_wire(model, rng)


def mutate_keras(model, rng):
    def mutate_config(text):
        mutate(config := json.loads(text), rng, [None, [], {}, "", "x", True, 1.5, -1, 10**9, [[]], [None], [10**9]])
        return json.dumps(config)

    in_bytes = rng.random() < 0.3
    if zipfile.is_zipfile(model) and rng.random() < 0.9:
        with zipfile.ZipFile(model) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        name = "model.weights.h5" if in_bytes else "config.json"
        members[name] = mutate_bytes(members[name], rng) if in_bytes else mutate_config(members[name])
        with zipfile.ZipFile(model, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    elif in_bytes or zipfile.is_zipfile(model):
        mutate_wire(model, rng)
    else:
        with h5py.File(model, "r+") as file:
            file.attrs["model_config"] = mutate_config(file.attrs["model_config"])


_GRAPHS = [ZOO / "image_classifier.pb", ZOO / "text_classifier"]
TARGETS = {
    "wire": (mutate_wire, _GRAPHS),
    "graph": (mutate_graph, _GRAPHS),
    "text": (mutate_text, [ZOO / "thermometer.pbtxt"]),
    "bundle": (mutate_bundle, [ZOO / "text_classifier"]),
    "tflite": (mutate_tflite, []),
    "keras": (mutate_keras, [ZOO / "forecaster.keras"]),
}


def _copy_model(source, directory):
    shutil.rmtree(directory, ignore_errors=True)
    if source.is_dir() or source.suffix == ".meta":
        shutil.copytree(source if source.is_dir() else source.parent, directory, copy_function=shutil.copyfile)
        return directory if source.is_dir() else directory / source.name
    directory.mkdir()
    return Path(shutil.copyfile(source, directory / source.name))


def run_fuzz_case(target, seed, directory, sources=()):
    mutator, defaults = TARGETS[target]
    rng, output = random.Random(seed), directory / "input/output.tflite"
    model = _copy_model(
        rng.choice(sources or defaults or [write_mixed_op_model(directory / "sound.tflite")]), directory / "input"
    )
    mutator(model, rng)
    # so that the scanner enters small fields too
    large, wire._MIN_SCANNED_BYTES = wire._MIN_SCANNED_BYTES, rng.choice([128, wire._MIN_SCANNED_BYTES])
    try:
        batchconv.convert(model, output, verify=False)
    except batchconv.ConversionError as error:
        assert not output.exists()
        if "not enough memory" in str(error):
            raise error.__cause__ from None
        return "refused"
    finally:
        wire._MIN_SCANNED_BYTES = large
    assert output.stat().st_size < 100_000_000, "the output exceeds 100 MB"
    return "converted"


class CpuTimeout(BaseException):
    pass


def _raise_timeout(*_):
    raise CpuTimeout


def main(target, seconds, *models):
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    signal.signal(signal.SIGPROF, _raise_timeout)
    counts, start, directory = collections.Counter(), time.process_time(), Path(tempfile.mkdtemp(prefix="fuzzing-"))
    for seed in itertools.count(random.randrange(1 << 30)):
        if time.process_time() - start > float(seconds):
            break
        signal.setitimer(signal.ITIMER_PROF, _TIMEOUT_SECONDS)
        try:
            counts[run_fuzz_case(target, seed, directory, list(map(Path, models)))] += 1
        except (Exception, CpuTimeout) as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = [
                frame for frame in frames if "site-packages" not in frame.filename and frame.name != "_raise_timeout"
            ][-1]
            failure = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
            if not counts[failure]:
                print(
                    f"{failure}: {str(error)[:150]}: {(directory / 'input').rename(directory / str(seed))}", flush=True
                )
            counts[failure] += 1
        signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{counts.total()} files in {time.process_time() - start:.0f} s: {dict(counts)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
