"""A GraphDef with its function library, variables and assets."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.body import Body, Library
from batchconv.readers.tensorflow.resource_names import ResourceNames
from batchconv.readers.tensorflow.schedule import Scheduler
from batchconv.readers.tensorflow.wire import ProtoFile

if TYPE_CHECKING:
    from batchconv.readers.tensorflow.variables import Checkpoint


@fast_dataclass(frozen=False, eq=False)
class Program:
    """A GraphDef, with the file that holds its weights and the checkpoint that holds its variables."""

    graph: pb.GraphDef
    file: ProtoFile
    directory: Path  # the only directory from which the graph may read files
    checkpoint: "Checkpoint | None" = None
    init_ops: Sequence[str] = ()  # the nodes that a loader runs after restoring the variables
    assets: Mapping[str, str] = field(default_factory=dict)  # tensor name -> the asset path that a loader feeds to it

    @cached_property
    def body(self) -> Body:
        return Body(self.graph.node)

    @cached_property
    def library(self) -> Library:
        return Library(self.graph, self.file)

    @cached_property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.library)

    @cached_property
    def resource_names(self) -> ResourceNames:
        return ResourceNames(self.body, self.checkpoint)

    def find_op_def(self, op: str) -> pb.OpDef | None:
        """Return the definition of `op`, which only a SavedModel or checkpoint contains."""
        op_defs = self.checkpoint.meta_graph.meta_info_def.stripped_op_list.op if self.checkpoint else ()
        return next((definition for definition in op_defs if definition.name == op), None)
