"""Column-wise serialization of the FlatBuffer tables, vectors and strings that a model has thousands of.

`flatbuffers.Builder` takes about 30 µs per table, and these functions about 1 µs. The builder grows downward, and an
offset is a distance from the end of its buffer.
"""

import itertools
import operator
import struct
from collections.abc import Iterable, Mapping, Sequence

import flatbuffers

Columns = Mapping[int, Sequence[int]]  # by the field's slot in the schema's table


def pack_strings(builder: flatbuffers.Builder, texts: Iterable[bytes]) -> list[int]:
    chunks = [len(text).to_bytes(4, "little") + text + bytes(4 - len(text) % 4) for text in texts]
    return _prepend_each(builder, chunks)


def pack_int_vectors(builder: flatbuffers.Builder, vectors: Iterable[Sequence[int]]) -> list[int]:
    return _prepend_each(builder, [struct.pack(f"<I{len(values)}i", len(values), *values) for values in vectors])


def pack_offset_vector(builder: flatbuffers.Builder, offsets: Sequence[int]) -> int:
    fields = range(builder.Offset() + 4 * len(offsets), 0, -4)
    return prepend_bytes(builder, struct.pack(f"<I{len(offsets)}i", len(offsets), *map(operator.sub, fields, offsets)))


def pack_tables(builder: flatbuffers.Builder, count: int, numbers: Columns, offsets: Columns) -> Sequence[int]:
    """Write `count` tables and return their offsets.

    Every field takes four bytes: a scalar in `numbers`, whose default must be 0, or an offset in `offsets`, where 0
    omits the field.
    """
    numbers, offsets = (
        {slot: column for slot, column in columns.items() if any(column)} for columns in (numbers, offsets)
    )
    slots, width = [*numbers, *offsets], 1 + len(numbers) + len(offsets)
    layouts = list(zip(*[map(bool, column) for column in offsets.values()])) or [()] * count
    vtables = {
        layout: _pack_vtable(builder, slots, (True,) * len(numbers) + layout) for layout in dict.fromkeys(layouts)
    }
    starts = range(builder.Offset() + 4 * width * count, builder.Offset(), -4 * width)
    words = [0] * (width * count)
    words[::width] = [vtables[layout] - start for layout, start in zip(layouts, starts)]
    for index, column in enumerate(numbers.values(), 1):
        words[index::width] = column
    for index, column in enumerate(offsets.values(), 1 + len(numbers)):
        words[index::width] = [offset and start - 4 * index - offset for offset, start in zip(column, starts)]
    prepend_bytes(builder, struct.pack(f"<{len(words)}i", *words))
    return starts


def pack_table(builder: flatbuffers.Builder, numbers: Mapping[int, int], offsets: Mapping[int, int]) -> int:
    """Write one table in which every field of `numbers` and `offsets` is present, and return its offset."""
    slots = [*numbers, *offsets]
    vtable = _pack_vtable(builder, slots, [True] * len(slots))
    start = vtable + 4 + 4 * len(slots)
    distances = map(operator.sub, range(vtable + 4 * len(offsets), 0, -4), offsets.values())
    return prepend_bytes(builder, struct.pack(f"<{1 + len(slots)}i", vtable - start, *numbers.values(), *distances))


def _pack_vtable(builder: flatbuffers.Builder, slots: Sequence[int], present: Sequence[bool]) -> int:
    positions = [0] * (max(slots, default=0) // 2 * 2 + 2)
    for index, (slot, is_present) in enumerate(zip(slots, present), 1):
        positions[slot] = 4 * index * is_present
    sizes = 4 + 2 * len(positions), 4 + 4 * len(slots)
    return prepend_bytes(builder, struct.pack(f"<{2 + len(positions)}H", *sizes, *positions))


def _prepend_each(builder: flatbuffers.Builder, chunks: list[bytes]) -> list[int]:
    _, *offsets = itertools.accumulate(map(len, chunks), initial=builder.Offset())
    prepend_bytes(builder, b"".join(reversed(chunks)))
    return offsets


def prepend_bytes(builder: flatbuffers.Builder, data: bytes) -> int:
    """Prepend `data` and return its offset. Its length and the builder's offset must be multiples of 4."""
    if builder.head < len(data):
        builder.Prep(4, len(data))
    builder.head -= len(data)
    builder.Bytes[builder.head : builder.head + len(data)] = data
    return len(builder.Bytes) - int(builder.head)
