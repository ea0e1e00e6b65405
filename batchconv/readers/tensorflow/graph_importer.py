"""Importing TensorFlow nodes into the IR. The import continues after an error, so that one run reports all of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchconv.builder import Builder, Context, Pass
from batchconv.diagnostics import DiagnosticError, Origin, Problem
from batchconv.ir import Node
from batchconv.ops.common import UNKNOWN_RANK
from batchconv.readers.tensorflow import messages_pb2 as pb
from batchconv.readers.tensorflow.array_flows import check_writes_are_returned
from batchconv.readers.tensorflow.body import Body, Function, Ref, SourceNode, format_ref, make_control_ref
from batchconv.readers.tensorflow.program import Program
from batchconv.readers.tensorflow.registry import (
    HANDLERS,
    IMPORTERS,
    OUTPUT_NAMES,
    Importer,
    decode_importer_attributes,
)
from batchconv.readers.tensorflow.resources import Resources
from batchconv.readers.tensorflow.schedule import MAX_CALL_DEPTH, MAX_STATEMENTS, TOO_LARGE_MESSAGE, is_state_write
from batchconv.readers.tensorflow.tensors import decode_tensors
from batchconv.readers.tensorflow.values import ArrayHandle, Failed, FailedDependencyError, Variable

_MALFORMED_NODE_ERRORS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, AssertionError)


class GraphImporter:
    """Imports a graph. Variables are tracked as values: `state` maps each written one to its current node."""

    def __init__(self, program: Program, context: Context, resources: Resources) -> None:
        self.program, self.b, self.resources = program, Builder(context), resources
        self.state: dict[Variable, Any] = {}
        self.failed_effects: list[Failed] = []  # state changes that could not be converted
        self.call_stack: list[str] = []  # the call stack, as function names
        self._scheduler, self._remaining_statements = program.scheduler, MAX_STATEMENTS

    def run(
        self, body: Body, bindings: Mapping[Ref, Any], fetches: Sequence[Ref], controls: Sequence[str] = ()
    ) -> list[Any]:
        """Import `body` and return the values of the `fetches` tensors, after also running the `controls` nodes."""
        results = self.walk(body, bindings, fetches, controls)[1]
        values = []
        for ref in fetches:
            try:
                values.append(bindings[ref] if ref in bindings else get_output_value(body, results, ref))
            except DiagnosticError as diagnostic_error:
                values.append(Failed(diagnostic_error.to_problem(Origin(format_ref(ref), "output"))))
        return values

    def walk(
        self, body: Body, bindings: Mapping[Ref, Any], fetches: Sequence[Ref], controls: Sequence[str] = ()
    ) -> tuple[list[SourceNode], dict[str, Any]]:
        """Return the statements that `run` needs, in order, and the result of each."""
        b, caller = self.b, self.b.origin
        roots = [ref[0] for ref in fetches if ref not in bindings]
        controls = [name for name in controls if make_control_ref(name) not in bindings]
        statements, effects = self._scheduler.plan(body, bindings, roots, controls)
        self._remaining_statements -= len(statements) + 1
        if self._remaining_statements < 0:
            raise DiagnosticError(TOO_LARGE_MESSAGE)
        results, ordering_errors = self._import_constants(statements), self._scheduler.find_ordering_errors(body)
        for statement in statements:
            origin = b.origin = statement.origin
            if origin.op == "Const":
                continue
            operands = []
            try:
                for ref in statement.operands:
                    if ref in bindings:
                        operands.append(bindings[ref])
                    elif type(value := results.get(ref[0])) is Node and not ref[2]:
                        operands.append(value)
                    else:
                        operands.append(get_output_value(body, results, ref))
                if origin.name in ordering_errors:
                    raise ordering_errors[origin.name]
                result = self._import_statement(statement, operands)
            except DiagnosticError as diagnostic_error:
                result = Failed(diagnostic_error.to_problem(origin), operands)
            except FailedDependencyError as dependency_error:
                result = Failed(None, [*operands, dependency_error.failed])
            except RecursionError:
                result = Failed(Problem(origin, "loops, branches or calls are nested too deeply"))
            except _MALFORMED_NODE_ERRORS as error:
                reason = f"the operands or attributes are invalid for this op ({type(error).__name__}: {error})"
                result = Failed(Problem(origin, reason), operands)
            results[origin.name] = result
            if effects and isinstance(result, Failed) and origin.name in effects:
                self.failed_effects.append(result)
        b.remarks.record_applied(Pass.PROPAGATE_ARRAY_DATA_TYPES, "nodes typed", len(statements))
        b.origin = caller
        return statements, results

    def call(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        if len(arguments) != len(function.parameters):
            raise DiagnosticError(
                f"function {function.name!r} takes {len(function.parameters)} arguments; got {len(arguments)}"
            )
        if function.implements and function.implements.name:
            from batchconv.readers.tensorflow.unsupported import import_implemented

            implemented_results: list[Any] | None = import_implemented(
                self.b, function.implements, self.read_reference_variables(arguments)
            )
            if implemented_results is not None:
                return implemented_results
        if function.name in self.call_stack:
            raise DiagnosticError(f"the function {function.name!r} calls itself")
        if len(self.call_stack) >= MAX_CALL_DEPTH:
            raise DiagnosticError(f"functions are nested more than {MAX_CALL_DEPTH} deep")
        self._scheduler.check_size(function.name)
        if any(isinstance(argument, ArrayHandle) for argument in arguments):
            check_writes_are_returned(function)
        self.call_stack.append(function.name)
        try:
            bindings = {(name, "", 0): value for name, value in zip(function.parameters, arguments)}
            return self.run(function.body, bindings, function.results, function.control_results)
        finally:
            self.call_stack.pop()

    def read(self, value: Any) -> Any:
        """Return the current value of `value` if it is a variable, or else `value` itself."""
        if not isinstance(value, Variable):
            return value
        return self.state[value] if value in self.state else self.resources.get_initial_value(self.b, value)

    def read_reference_variables(self, values: Sequence[Any]) -> list[Any]:
        """Return `values` with TF1 reference variables read. Resource variables remain handles."""
        return [self.read(x) if isinstance(x, Variable) and x.is_reference else x for x in values]

    def read_tensor(self, value: Any) -> Node:
        if isinstance(value := self.read(value), Failed):
            raise FailedDependencyError(value)
        if not isinstance(value, Node):
            raise DiagnosticError("an operand is not a tensor")
        return value

    def _import_constants(self, statements: Sequence[SourceNode]) -> dict[str, Any]:
        constants = [statement for statement in statements if statement.origin.op == "Const"]
        tensors = [statement.definition.attr["value"].tensor for statement in constants]
        b, results = self.b, dict[str, Any]()
        for statement, array in zip(
            constants, decode_tensors(tensors, self.program.file, b.context) if tensors else ()
        ):
            origin = b.origin = statement.origin
            results[origin.name] = (
                Failed(array.to_problem(origin)) if isinstance(array, DiagnosticError) else b.const(array)
            )
        return results

    def _import_statement(self, statement: SourceNode, operands: list[Any]) -> Any:
        op = statement.origin.op
        if (importer := IMPORTERS.get(op)) is not None:
            return self._apply_importer(importer, statement.definition, operands)
        if (handler := HANDLERS.get(op)) is not None:
            return handler(self, statement, operands)
        if op in self.program.library:
            return self.call(self.program.library[op], operands)
        if is_state_write(op):
            raise DiagnosticError("this op modifies a variable or table and is not supported")
        from batchconv.readers.tensorflow.unsupported import import_unsupported

        return import_unsupported(
            self.b, statement.definition, self.read_reference_variables(operands), self.program.find_op_def(op)
        )

    def _apply_importer(self, importer: Importer, definition: pb.NodeDef, operands: list[Any]) -> Any:
        if len(operands) not in importer.operands:
            raise DiagnosticError(f"the op cannot take {len(operands)} operands")
        for operand in operands:
            if type(operand) is not Node or not operand.type.ranked or importer.handles:
                operands = [self.read(operand) for operand in operands]
                if any(isinstance(operand, Failed) for operand in operands):
                    return Failed(None, operands)
                _check_operand_kinds(importer, operands)
                break
        attributes = decode_importer_attributes(importer, definition) if importer.attributes else {}
        result = importer.function(self.b, *operands, **attributes)
        # An unwrapped node would match any output name.
        return [result] if importer.outputs and type(result) is Node else result


def _check_operand_kinds(importer: Importer, operands: Sequence[Any]) -> None:
    for position, operand in enumerate(operands):
        if not isinstance(operand, importer.handles.get(position, Node)):
            raise DiagnosticError(
                f"operand {position} is {'of the wrong kind' if importer.handles else 'not a tensor'}"
            )
        if isinstance(operand, Node) and not operand.type.ranked and not importer.any_rank:
            raise DiagnosticError(*UNKNOWN_RANK)


def get_output_value(body: Body, results: Mapping[str, Any], ref: Ref) -> Any:
    """Return the value of tensor `ref` among the `results` of importing `body`."""
    name, output, index = ref
    if (result := results.get(name)) is None:
        raise DiagnosticError(
            f"the node depends on itself through {name!r}" if name in body.nodes else f"there is no node {name!r}"
        )
    if isinstance(result, Failed):
        return result
    values = result if isinstance(result, list) else [result]
    if names := getattr(result, "names", None) or OUTPUT_NAMES.get(body.nodes[name].op):
        selected = [value for key, value in zip(names, values) if key == output] if output else values
        values = [item for value in selected for item in (value if isinstance(value, list) else [value])]
    if index >= len(values):
        raise DiagnosticError(f"output {output or index!r} of {name!r} does not exist or is not supported")
    return values[index]
