"""Frozen graphs, binary or text."""

from batchconv.builder import Context
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Model
from batchconv.options import Options
from batchconv.readers.interface import reject_options
from batchconv.readers.kinds import Source
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.endpoints import read_by_names
from batchconv.readers.tensorflow.program import Program
from batchconv.readers.tensorflow.wire import ProtoFile


def load(source: Source) -> Program:
    file = ProtoFile(source.path)
    graph = file.parse(pb.GraphDef)
    if not graph.node or not graph.node[0].op:
        raise DiagnosticError("the file contains no TensorFlow graph, nor any other supported model format")
    return Program(graph, file, source.path.parent)


def read(source: Source, options: Options, context: Context) -> Model:
    reject_options(options, "a GraphDef", "signatures", "tags")
    return read_by_names(load(source), options, context)
