"""The nodes of a graph or function, with lookup by name and topological sorting."""

import copy
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.wire import ProtoFile

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})

# A tensor reference: the node name, the output name (in functions only), and the output index.
type Ref = tuple[str, str, int]


def parse_ref(text: str) -> Ref:
    if ":" not in text:
        return text, "", 0
    node, _, index = text.rpartition(":")
    if not index.isdecimal():
        return node, index, 0
    node, _, output = node.partition(":")
    return node, output, int(index)


def format_ref(ref: Ref) -> str:
    node, output, index = ref
    return f"{node}:{output}:{index}" if output else f"{node}:{index}" if index else node


def make_control_ref(name: str) -> Ref:
    """Return the key that, among bound tensors, marks node `name` as executed, so that control edges to it are
    ignored.
    """
    return name, "^", 0


class SourceNode(NamedTuple):
    origin: Origin
    definition: pb.NodeDef
    operands: list[Ref]
    controls: list[str]  # nodes that must run first
    region: Any = None  # the TF1 loop or conditional that this statement represents


class Body:
    def __init__(self, nodes: Iterable[pb.NodeDef], handles: Iterable[str] = ()) -> None:
        node_list = list(nodes)
        self.handles = frozenset(handles)  # the parameters that are resources
        self.nodes = {node.name: node for node in node_list}
        if len(self.nodes) != len(node_list):
            duplicates = [node for node in node_list if self.nodes[node.name] is not node]
            raise ConversionError(Problem(Origin(n.name, n.op), "two nodes have this name") for n in duplicates)
        self._statements: dict[str, SourceNode] = {}

    def get_statement(self, name: str) -> SourceNode:
        if (statement := self._statements.get(name)) is None:
            node, operands, controls = self.nodes[name], [], []
            for text in node.input[:]:
                if text[:1] == "^":
                    controls.append(text[1:])
                else:
                    operands.append(parse_ref(text) if ":" in text else (text, "", 0))
            statement = self._statements[name] = SourceNode(Origin(name, node.op), node, operands, controls)
        return statement

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset([node.op for node in self.nodes.values()])

    def replace_statements(self, statements: Mapping[str, SourceNode]) -> "Body":
        """Return a copy of the body in which `statements` replace the nodes with the same names, or are added."""
        other = copy.copy(self)
        other._statements = self._statements | dict(statements)
        if added := {name: s.definition for name, s in statements.items() if name not in self.nodes}:
            other.nodes = self.nodes | added
            vars(other).pop("ops", None)
        return other

    def skip_identities(self, ref: Ref, bindings: Container[Ref] = ()) -> Ref:
        for _ in self.nodes:  # bounded, in case of a cycle
            if ref in bindings or ref[0] not in self.nodes:
                break
            statement = self.get_statement(ref[0])
            if statement.origin.op not in ("Identity", "RefIdentity") or not statement.operands:
                break
            ref = statement.operands[0]
        return ref

    def sort_topologically(
        self, roots: Iterable[str], bindings: Container[Ref], controls: bool = False
    ) -> list[SourceNode]:
        """Return the ancestors of `roots` in topological order, stopping at the tensors in `bindings`.

        A missing node is omitted and a cycle is broken at an arbitrary edge: both result in an operand without a value.
        """
        ordered: list[SourceNode] = []
        visited, nodes, statement_cache = set[str](), self.nodes, self._statements
        stack: list[str | SourceNode] = [*reversed(list(roots))]
        while stack:
            top = stack.pop()
            if not isinstance(top, str):
                ordered.append(top)
            elif top not in visited and top in nodes:
                visited.add(top)
                statement = statement_cache.get(top) or self.get_statement(top)
                stack.append(statement)
                for ref in statement.operands[::-1]:
                    if ref not in bindings:
                        stack.append(ref[0])
                if controls and statement.controls:
                    stack += [name for name in reversed(statement.controls) if make_control_ref(name) not in bindings]
        return ordered


class Function(NamedTuple):
    name: str
    parameters: list[str]
    results: list[Ref]
    control_results: list[str]
    body: Body
    implements: pb.NameAttrList | None  # the op that the function implements


class Library:
    """The functions of a graph, each parsed on first access."""

    def __init__(self, graph: pb.GraphDef, file: ProtoFile) -> None:
        self._file = file
        self._stubs = {function.signature.name: function for function in graph.library.function}
        self._functions: dict[str, Function] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._stubs

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            if name not in self._stubs:
                raise DiagnosticError(f"the called function {name!r} is not in the function library")
            definition = self._file.parse_function(self._stubs[name])
            signature = definition.signature
            self._functions[name] = Function(
                name,
                [argument.name for argument in signature.input_arg],
                [parse_ref(definition.ret.get(result.name, "")) for result in signature.output_arg],
                sorted(definition.control_ret.values()),
                Body(definition.node_def, [x.name for x in signature.input_arg if x.type == pb.DT_RESOURCE]),
                definition.attr["_implements"].func if "_implements" in definition.attr else None,
            )
        return self._functions[name]
