"""TF1 checkpoints: a `.meta` graph with its `.index` and data files."""

from pathlib import Path

from batchconv.builder import Context
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Model
from batchconv.options import Options
from batchconv.readers.interface import reject_options
from batchconv.readers.kinds import Source
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.endpoints import read_by_names
from batchconv.readers.tensorflow.program import Program
from batchconv.readers.tensorflow.variables import Checkpoint
from batchconv.readers.tensorflow.wire import ProtoFile


def create_checkpoint_program(
    meta_graph: pb.MetaGraphDef, file: ProtoFile, directory: Path, prefix: Path, context: Context
) -> Program:
    if not meta_graph.graph_def.node:
        raise DiagnosticError("the file contains no TensorFlow graph")
    program = Program(meta_graph.graph_def, file, directory)
    program.checkpoint = Checkpoint(meta_graph, program.body, program.library, prefix, context)
    return program


def load(source: Source, context: Context) -> Program:
    file = ProtoFile(source.path)
    return create_checkpoint_program(
        file.parse(pb.MetaGraphDef), file, source.path.parent, source.path.with_suffix(""), context
    )


def read(source: Source, options: Options, context: Context) -> Model:
    reject_options(options, "a checkpoint", "signatures", "tags")
    return read_by_names(load(source, context), options, context)
