"""Resolving which nodes refer to the same variable or table, by the keys of TensorFlow's resource manager."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.body import Body, SourceNode
from batchconv.readers.tensorflow.values import TABLE_PARTS

if TYPE_CHECKING:
    from batchconv.readers.tensorflow.variables import Checkpoint

_ANONYMOUS_NAME = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
_DEFAULT_CONTAINER = b"localhost"
_RESOURCE_TYPES = {
    "VarHandleOp": "resource variable",
    **dict.fromkeys(("Variable", "VariableV2"), "reference variable"),
    **dict.fromkeys(("HashTable", "HashTableV2", "MutableHashTable", "MutableHashTableV2"), "table"),
}


class _ResourceKey(NamedTuple):
    resource_type: str
    container: bytes
    shared_name: bytes


class ResourceNames:
    """Assigns one canonical node name to all nodes that refer to the same resource."""

    def __init__(self, body: Body, checkpoint: "Checkpoint | None") -> None:
        self._body, self._checkpoint = body, checkpoint
        self._has_object_graph = checkpoint is not None and checkpoint.meta_graph.HasField("object_graph_def")
        self._names: dict[_ResourceKey, str] = {}

    def resolve_name(self, statement: SourceNode, call_stack: Sequence[str]) -> str:
        """Return the canonical name of the resource of `statement`, inside the functions of `call_stack`."""
        name = "/".join([*call_stack[-1:], statement.origin.name])
        # The TF2 loader creates one resource for each saved object, whatever its shared_name.
        if self._has_object_graph and not call_stack and self._has_saved_value(name):
            return name
        if (key := self._get_key(statement.definition)) is None:
            return name
        if key not in self._names:
            aliases = self._top_level_aliases.get(key, [name])
            self._names[key] = aliases[0] if len(aliases) == 1 else max(aliases, key=self._rank_alias)
        return self._names[key]

    @cached_property
    def _top_level_aliases(self) -> dict[_ResourceKey, list[str]]:
        aliases: dict[_ResourceKey, list[str]] = {}
        for name, node in self._body.nodes.items():
            if node.op in _RESOURCE_TYPES and (key := self._get_key(node)):
                aliases.setdefault(key, []).append(name)
        return aliases

    def _get_key(self, node: pb.NodeDef) -> _ResourceKey | None:
        """Return None if the resource is private to `node`."""
        resource_type, attributes = _RESOURCE_TYPES[node.op], node.attr
        container, name = (attributes[key].s if key in attributes else b"" for key in ("container", "shared_name"))
        uses_node_name = "use_node_name_sharing" in attributes and attributes["use_node_name_sharing"].b
        if resource_type == "table" and not name and not uses_node_name:
            return None
        # In a session, the empty shared_name of a VarHandleOp is a name like any other.
        if not name and (node.op != "VarHandleOp" or self._has_object_graph):
            name = node.name.encode()
        return None if name == _ANONYMOUS_NAME else _ResourceKey(resource_type, container or _DEFAULT_CONTAINER, name)

    def _rank_alias(self, name: str) -> tuple[bool, bool]:
        """Saved values and initializers are found by node name, so a node that has one ranks highest."""
        return self._has_saved_value(name), f"{name}/Assign" in self._body.nodes

    def _has_saved_value(self, name: str) -> bool:
        op = self._body.nodes[name].op if name in self._body.nodes else ""
        if self._checkpoint is None or op.startswith("HashTable"):  # immutable tables are not in the checkpoint
            return False
        return self._checkpoint.has_value(name + TABLE_PARTS[0] if op.startswith("MutableHashTable") else name)
