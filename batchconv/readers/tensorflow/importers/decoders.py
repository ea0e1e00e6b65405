"""CTC decoding of the logits of speech and text recognizers."""

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.dims import normalize_axis
from batchconv.ir.types import I32, I64
from batchconv.ops import elementwise as ops
from batchconv.ops.common import require_rank
from batchconv.ops.indexing import Where
from batchconv.ops.reduce import REDUCE_MAX, SUM, ArgMax
from batchconv.ops.sequence import Cumsum
from batchconv.readers.tensorflow.registry import importer


@importer("CTCGreedyDecoder", outputs=("decoded_indices", "decoded_values", "decoded_shape", "log_probability"))
def ctc_greedy_decoder(
    b: Builder, logits: Node, lengths: Node, *, merge_repeated: bool = False, blank_index: int = -1
) -> list[Node]:
    require_rank(logits, 3, "logits")
    steps, batch, classes = b.get_dims(logits)
    if isinstance(classes, int):
        normalize_axis(blank_index, classes)
    logits = b.transpose(logits, (1, 0, 2))
    labels = b.emit(ArgMax(I32), logits, b.ints(2))
    in_sequence = b.emit(ops.LESS, b.arange(steps), b.expand_dims(lengths, 1))
    blank = b.add(b.to_scalar(classes), blank_index) if blank_index < 0 else blank_index
    is_emitted = b.emit(ops.LOGICAL_AND, in_sequence, b.binary(ops.NOT_EQUAL, labels, blank))
    if merge_repeated:
        previous = b.narrow(b.pad(labels, [(0, 0), (1, 0)], -1), 1, None, -1)
        is_emitted = b.emit(ops.LOGICAL_AND, is_emitted, b.emit(ops.NOT_EQUAL, labels, previous))
    counts, coordinates = b.cast(is_emitted, I32), b.emit(Where(), is_emitted)
    output_indices = b.gather_nd(b.emit(Cumsum(exclusive=True), counts, b.ints(1)), coordinates)
    max_length = b.reduce(REDUCE_MAX, b.reduce(SUM, counts, [1]), [0])
    max_logits = b.select(in_sequence, b.reduce(REDUCE_MAX, logits, [2]), 0)
    return [
        b.stack([b.index(coordinates, 1, 0), b.cast(output_indices, I64)], 1),
        b.cast(b.gather_nd(labels, coordinates), I64),
        b.cast(b.to_vector([batch, max_length]), I64),
        b.emit(ops.NEG, b.reduce(SUM, max_logits, [1], keep_dims=True)),
    ]
