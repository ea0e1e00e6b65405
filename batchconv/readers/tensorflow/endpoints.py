"""Building a `Model` from the named inputs and outputs of a TensorFlow graph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from batchconv.builder import Builder, Context
from batchconv.builder.dead_argument_elimination import eliminate_dead_arguments
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem, suggest_close_match
from batchconv.ir import Graph, Model, Node, TensorType
from batchconv.ir.dims import are_compatible, is_static
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.ir.types import STRING
from batchconv.ops.state import VarHandle
from batchconv.options import Options
from batchconv.readers.interface import InputShapeResolver, normalize_tensor_name
from batchconv.readers.tensorflow.body import CALLS, Body, Ref, make_control_ref, parse_ref
from batchconv.readers.tensorflow.graph_importer import GraphImporter
from batchconv.readers.tensorflow.initializers import initialize_resources, initialize_state
from batchconv.readers.tensorflow.inputs import infer_input_type
from batchconv.readers.tensorflow.io_inference import infer_inputs, infer_outputs
from batchconv.readers.tensorflow.program import Program
from batchconv.readers.tensorflow.registry import is_known
from batchconv.readers.tensorflow.resources import Resources
from batchconv.readers.tensorflow.values import Failed, Variable, collect_diagnostics
from gpu_kernels import HostArray

DEFAULT_SIGNATURE = "serving_default"
_ROLES = ("input", "output", "constant", "RNN state")


@fast_dataclass()
class Endpoints:
    """One signature. Each mapping is from a user-visible name to a tensor of the graph."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    constants: Mapping[str, tuple[str, Any]] = field(default_factory=dict)  # (tensor, value)
    states: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # (tensor, source of its back edge)
    defaults: Mapping[str, HostArray] = field(default_factory=dict)  # default values of inputs
    other_names: Sequence[str] = ()  # candidates to suggest for an unknown name

    def list_tensors(self) -> list[tuple[str, str]]:
        """Return the (tensor, role) pair of every endpoint."""
        tensors_by_role = [("input", self.inputs.values()), ("output", self.outputs.values())]
        return [
            *((tensor, role) for role, tensors in tensors_by_role for tensor in tensors),
            *((tensor, "constant") for tensor, _ in self.constants.values()),
            *((tensor, "RNN state") for pair in self.states.values() for tensor in pair),
        ]


def read_by_names(program: Program, options: Options, context: Context) -> Model:
    """Import the subgraph between `options.inputs` and `options.outputs`."""
    constants = {name: (name, value) for name, value in (options.constants or {}).items()}
    states = {name: (name, source) for name, source in (options.rnn_states or {}).items()}
    sources = [source for _, source in states.values()]
    outputs = list(options.outputs or ())
    if not outputs:
        sinks = infer_outputs(program.body)
        outputs = [name for name in sinks if name not in map(normalize_tensor_name, sources)] or sinks
    endpoints = Endpoints({n: n for n in options.inputs or ()}, {n: n for n in outputs}, constants, states)
    if options.inputs is None:
        inputs = infer_inputs(_resolve_body(program, endpoints), [*outputs, *sources], [*constants, *states], options)
        endpoints = replace(endpoints, inputs={name: name for name in inputs})
    return import_model(program, {DEFAULT_SIGNATURE: endpoints}, context)


def import_model(program: Program, signatures: Mapping[str, Endpoints], context: Context) -> Model:
    """Import `signatures`. Only importing reveals which variables are written, so it repeats to a fixed point."""
    bodies = {key: _resolve_body(program, endpoints) for key, endpoints in signatures.items()}
    resources, shapes = initialize_resources(program, context), InputShapeResolver(context.options, context)
    while True:
        assumed = dict(resources.written)
        signature_imports = [
            _SignatureImport(key, GraphImporter(program, context, resources), bodies[key], e, shapes)
            for key, e in signatures.items()
        ]
        if resources.written == assumed:
            break
        for variable in resources.written.keys() - assumed.keys():
            initialize_state(program, context, resources, variable)
    live = _find_live_variables(signature_imports, resources)
    if (
        problems := [
            problem for signature_import in signature_imports for problem in signature_import.report_diagnostics(live)
        ]
        or shapes.report_unused()
    ):
        raise ConversionError(problems)
    graphs = {signature_import.key: signature_import.build_graph(live) for signature_import in signature_imports}
    setup = resources.setup(Builder(context), live, list(graphs.values()))
    return Model({key: replace(graph, setup=setup) if setup else graph for key, graph in graphs.items()})


def _resolve_body(program: Program, endpoints: Endpoints) -> Body:
    """Return the top-level graph, with its calls inlined if a tensor of `endpoints` may be inside a function."""
    body, tensors = program.body, endpoints.list_tensors()
    if missing := [name for tensor, _ in tensors if (name := parse_ref(tensor)[0]) not in body.nodes]:
        from batchconv.readers.tensorflow.inlining import inline_calls

        enclosing_calls = [name.rsplit("/", depth)[0] for name in missing for depth in range(name.count("/") + 1)]
        body = inline_calls(
            body,
            program.library,
            [*enclosing_calls, *_get_node_names([*endpoints.outputs.values(), *endpoints.other_names])],
        )
    problems = []
    for tensor, role in tensors:
        if (name := parse_ref(tensor)[0]) not in body.nodes:
            hint = suggest_close_match(name, [*endpoints.other_names, *body.nodes])
            problems.append(Problem(Origin(tensor, role), "the model has no such tensor", hint))
    if problems:
        raise ConversionError(problems)
    return body


def _get_node_names(tensors: Iterable[str]) -> list[str]:
    return [parse_ref(tensor)[0] for tensor in tensors]


def _find_live_variables(signature_imports: Sequence["_SignatureImport"], resources: Resources) -> list[Variable]:
    """Return the written variables that an output depends on, in the same call or a later one.

    The others are dropped.
    """
    live: list[Variable] = []
    while resources.written:
        handles = {node.op for signature_import in signature_imports for node in signature_import.build_graph(live)}
        observed = [variable for variable in resources.written if VarHandle(variable.name) in handles]
        if observed == live:
            break
        live = observed
    return live


class _SignatureImport:
    """The result of importing one signature once."""

    def __init__(
        self, key: str, graph_importer: GraphImporter, body: Body, endpoints: Endpoints, shapes: InputShapeResolver
    ) -> None:
        self.key, self._graph_importer, self._body, self._endpoints, self._shapes = (
            key,
            graph_importer,
            body,
            endpoints,
            shapes,
        )
        b, resources = graph_importer.b, graph_importer.resources
        self._bindings: dict[Ref, Any] = {}
        self._entry_values = {variable: resources.read_on_entry(b, variable) for variable in resources.written}
        graph_importer.state.update(self._entry_values)
        self._inputs = {name: self._bind_tensor(name, tensor, "input") for name, tensor in endpoints.inputs.items()}
        self._bound_values = [
            self._bind_tensor(name, tensor, "constant") for name, (tensor, _) in endpoints.constants.items()
        ]
        self._bound_values += [
            self._bind_tensor(name, tensor, "RNN state") for name, (tensor, _) in endpoints.states.items()
        ]
        tensors = [*endpoints.outputs.values(), *(source for _, source in endpoints.states.values())]
        values = list(
            map(self._resolve_output, tensors, graph_importer.run(body, self._bindings, list(map(parse_ref, tensors))))
        )
        self._outputs = dict(zip(endpoints.outputs, values))
        graph_importer.state.update(zip(map(_create_rnn_variable, endpoints.states), values[len(self._outputs) :]))
        for variable, value in graph_importer.state.items():
            try:
                resources.record_final_value(b, variable, value)
            except DiagnosticError as error:
                graph_importer.state[variable] = Failed(error.to_problem(Origin(variable.name, variable.op)))

    def build_graph(self, live: Sequence[Variable]) -> Graph:
        """Build the graph with the writes to the `live` variables, omitting failed values."""
        b, write = self._graph_importer.b, self._graph_importer.resources.write
        effects = [
            write(b, variable, x) for variable, x in self._get_modified_state(live).items() if isinstance(x, Node)
        ]
        inputs, outputs = (
            {k: x for k, x in mapping.items() if isinstance(x, Node)} for mapping in (self._inputs, self._outputs)
        )
        return eliminate_dead_arguments(b, Graph(inputs, outputs, tuple(effects)))

    def report_diagnostics(self, live: Sequence[Variable]) -> list[Problem]:
        """Return the diagnostics. If some are for unsupported ops, append one that suggests a subgraph without them."""
        problems, graph_importer, endpoints = self._collect_diagnostics(live), self._graph_importer, self._endpoints
        if all(is_known(problem.origin.op) or problem.origin.op in _ROLES for problem in problems):
            return problems
        from batchconv.readers.tensorflow.inlining import inline_calls
        from batchconv.readers.tensorflow.subgraph_selection import SubgraphSelector

        body, roots = self._body, _get_node_names(endpoints.outputs.values())
        if body is graph_importer.program.body and not CALLS.isdisjoint(body.ops):
            body = inline_calls(body, graph_importer.program.library, roots)
        inlined_import = _SignatureImport(
            self.key,
            GraphImporter(graph_importer.program, graph_importer.b.context, graph_importer.resources),
            body,
            endpoints,
            self._shapes,
        )
        inputs, outputs = (
            {parse_ref(t): name for name, t in mapping.items()} for mapping in (endpoints.inputs, endpoints.outputs)
        )
        problems = inlined_import._collect_diagnostics(live) or problems
        if hint := SubgraphSelector(
            inlined_import._graph_importer, body, inlined_import._bindings, inputs, outputs
        ).suggest_options():
            problems.append(Problem(Origin(self.key, "signature"), "only a subgraph can be converted", hint))
        return problems

    def _collect_diagnostics(self, live: Sequence[Variable]) -> list[Problem]:
        ends = [
            *self._inputs.values(),
            *self._bound_values,
            *self._outputs.values(),
            *self._get_modified_state(live).values(),
        ]
        return collect_diagnostics([*ends, *self._graph_importer.failed_effects])

    def _get_modified_state(self, live: Sequence[Variable]) -> dict[Variable, Any]:
        state = self._graph_importer.state
        return {variable: state[variable] for variable in live if state[variable] is not self._entry_values[variable]}

    def _resolve_output(self, tensor: str, value: Any) -> Node | Failed:
        if isinstance(value := self._graph_importer.read(value), Node | Failed):
            return value
        return Failed(Problem(Origin(tensor, "output"), "the value is not a tensor", "Choose others with --outputs."))

    def _bind_tensor(self, name: str, tensor: str, role: str) -> Node | Failed:
        graph_importer, ref = self._graph_importer, parse_ref(tensor)
        origin = graph_importer.b.origin = Origin(normalize_tensor_name(tensor), role)
        value: Node | Failed
        try:
            if ref in self._bindings:
                raise DiagnosticError(f"tensor {tensor!r} is listed twice")
            declared, default_node = infer_input_type(
                graph_importer.program, self._body, ref, self._bindings, graph_importer.b.context
            )
            if role == "constant":
                value = graph_importer.b.const(_as_array(self._endpoints.constants[name][1], declared))
            elif role == "input":
                default = self._endpoints.defaults.get(name, default_node.value if default_node else None)
                value = graph_importer.b.input(self._shapes.resolve([name, tensor], declared), default)
            else:
                value = self._read_rnn_state(name, self._shapes.resolve([name, tensor], declared), default_node)
        except DiagnosticError as error:
            value = Failed(error.to_problem(origin))
        self._bindings[ref], self._bindings[make_control_ref(ref[0])] = value, None
        return value

    def _read_rnn_state(self, name: str, type: TensorType, default_node: Node | None) -> Node | Failed:
        """Read RNN state `name`, whose initial value is the constant that it replaces, or else zeros."""
        b, resources, variable = self._graph_importer.b, self._graph_importer.resources, _create_rnn_variable(name)
        if variable not in resources.written:
            if not type.ranked or not is_static(type.shape) or type.dtype == STRING:
                raise DiagnosticError(
                    f"state must be numeric with a static shape; got {type}", "Specify its --input-shape."
                )
            is_valid_initializer = (
                default_node is not None and default_node.is_constant and default_node.shape == type.shape
            )
            resources.initialized[variable] = (
                default_node if default_node and is_valid_initializer else b.const(np.zeros(type.shape, type.dtype))
            )
            resources.written[variable] = None
        return self._entry_values.get(variable) or resources.read_on_entry(b, variable)


def _create_rnn_variable(name: str) -> Variable:
    return Variable(normalize_tensor_name(name), "RNN state")


def _as_array(value: Any, type: TensorType) -> HostArray:
    """Convert the user-specified `value` to `type`. A scalar is broadcast to a static shape."""
    try:
        source_array = np.asarray(value)
        if (source_array.dtype.kind in "USO") != (type.dtype == STRING):
            raise ValueError
        if type.dtype == STRING:
            source_array = np.char.encode(source_array) if source_array.dtype.kind == "U" else source_array
        array = source_array.astype(type.dtype)
        if type.dtype.kind in "biu" and not np.array_equal(array, source_array):
            raise ValueError
    except (ValueError, TypeError, OverflowError):
        raise DiagnosticError(f"{value!r:.60} is not a value for {type}") from None
    if not array.ndim and is_static(type.shape):
        return np.broadcast_to(array, type.shape)
    if type.ranked and not are_compatible(array.shape, type.shape):
        raise DiagnosticError(f"a value of shape {list(array.shape)} does not fit {type}")
    return array
