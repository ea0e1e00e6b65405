"""Selecting the subgraph that excludes the nodes which cannot be converted."""

import shlex
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import STRING
from batchconv.readers.tensorflow.body import Body, Ref, format_ref
from batchconv.readers.tensorflow.graph_importer import GraphImporter, get_output_value
from batchconv.readers.tensorflow.inputs import PLACEHOLDERS, infer_input_type
from batchconv.readers.tensorflow.values import Failed

# A failed ancestor of one of these ops is classified as preprocessing, and any other failure as postprocessing.
_NETWORK_OP_PREFIXES = ("MatMul", "BatchMatMul", "Conv", "DepthwiseConv", "Einsum", "ResourceGather")


class SubgraphSelector:
    """Selects a convertible subgraph. `inputs` and `outputs` map tensors to their user-visible names."""

    def __init__(
        self,
        graph_importer: GraphImporter,
        body: Body,
        bindings: Mapping[Ref, Any],
        inputs: Mapping[Ref, str],
        outputs: Mapping[Ref, str],
    ) -> None:
        self._graph_importer, self._body, self._bindings, self._inputs = graph_importer, body, bindings, inputs
        statements, self._results = graph_importer.walk(body, bindings, list(outputs))
        self._statements = {statement.origin.name: statement for statement in statements}
        self._outputs = {self._resolve_source(ref): name for ref, name in outputs.items()}
        self._operands = {name: list(map(self._resolve_source, s.operands)) for name, s in self._statements.items()}

    def suggest_options(self) -> str:
        """Return a hint with the options that select the convertible subgraph, or "" if there is none."""
        names = self._find_ancestors(self._get_producers(self._outputs))
        failed = [name for name in names if self._get_failure(name)]
        root_failures = set(filter(self._is_root_failure, failed))
        network = [name for name in names if self._statements[name].origin.op.startswith(_NETWORK_OP_PREFIXES)]
        if network:
            preprocessing = self._find_failed_ancestors(
                root_failures.intersection(self._find_ancestors(network)), failed
            )
            output_refs = self._select_outputs(names, root_failures - preprocessing, preprocessing)
        else:  # select the descendants of the failed nodes, or else their ancestors
            preprocessing = self._find_failed_ancestors(root_failures, failed)
            output_refs = self._select_outputs(names, set(), preprocessing)
            if not output_refs and (output_refs := self._select_outputs(names, root_failures, set())):
                preprocessing = set()
        # the model only decodes strings, which the application can do itself
        if not output_refs and self._has_string_input():
            output_refs, preprocessing = list(self._outputs), self._find_failed_ancestors(root_failures, failed)
        if not output_refs or not root_failures:
            return ""
        retained = self._find_ancestors(
            [name for name in self._get_producers(output_refs) if name not in preprocessing], stops=preprocessing
        )
        used = dict.fromkeys([*(ref for name in retained for ref in self._operands[name]), *output_refs])
        return self._format_options(
            [ref for ref in used if ref in self._inputs or ref[0] in preprocessing], output_refs
        )

    def _has_string_input(self) -> bool:
        return any(isinstance(x := self._bindings[ref], Node) and x.dtype == STRING for ref in self._inputs)

    def _format_options(self, input_refs: list[Ref], output_refs: list[Ref]) -> str:
        new_inputs = [ref for ref in input_refs if ref not in self._inputs]
        inputs = ",".join(self._inputs.get(ref) or format_ref(ref) for ref in input_refs)
        outputs = ",".join(self._outputs.get(ref) or format_ref(ref) for ref in output_refs)
        unranked = ", ".join(format_ref(ref) for ref in new_inputs if not self._has_rank(ref))
        options = f"--inputs {shlex.quote(inputs)} " * bool(new_inputs) + f"--outputs {shlex.quote(outputs)}"
        return f"Select it with {options}" + f" and an --input-shape for {unranked}" * bool(unranked)

    def _find_failed_ancestors(self, root_failures: Collection[str], failed: Iterable[str]) -> set[str]:
        return set(self._find_ancestors(root_failures)).intersection(failed)

    def _select_outputs(self, names: list[str], root_failures: set[str], preprocessing: set[str]) -> list[Ref]:
        """Return the outputs that do not depend on `root_failures`, and the computed operands of those nodes."""
        postprocessing = set(root_failures)
        for name in names:
            if not postprocessing.isdisjoint(self._get_producers(self._operands[name])):
                postprocessing.add(name)
        output_refs = [ref for ref in self._outputs if ref[0] not in postprocessing and ref[0] not in preprocessing]
        failure_operands = [ref for name in names if name in root_failures for ref in self._operands[name]]
        return list(
            dict.fromkeys(
                output_refs
                + [ref for ref in failure_operands if ref[0] not in postprocessing and self._is_computed(ref)]
            )
        )

    def _resolve_source(self, ref: Ref) -> Ref:
        """Resolve `ref` through the IdentityN nodes that forward the results of inlined calls."""
        for _ in self._statements:
            statement = None if ref in self._bindings else self._statements.get(ref[0])
            if statement is None or statement.origin.op != "IdentityN" or ref[2] >= len(statement.operands):
                break
            ref = statement.operands[ref[2]]
        return ref

    def _get_producers(self, refs: Iterable[Ref]) -> list[str]:
        return [ref[0] for ref in refs if ref not in self._bindings]

    def _find_ancestors(self, names: Iterable[str], stops: Collection[str] = ()) -> list[str]:
        """Return `names` and their ancestors, excluding `stops`, in import order."""
        required = set(names)
        for name in reversed(self._statements):
            if name in required:
                required.update(other for other in self._get_producers(self._operands[name]) if other not in stops)
        return [name for name in self._statements if name in required]

    def _get_value(self, ref: Ref) -> Any:
        try:
            return self._bindings[ref] if ref in self._bindings else get_output_value(self._body, self._results, ref)
        except DiagnosticError:
            return None

    def _get_failure(self, name: str) -> Failed | None:
        result = self._results[name]
        return next((x for x in (result if isinstance(result, list) else [result]) if isinstance(x, Failed)), None)

    def _is_root_failure(self, name: str) -> bool:
        """Return whether the failed node `name` has its own diagnostic, rather than only a failed operand."""
        result, operands = self._get_failure(name), list(map(self._get_value, self._operands[name]))
        if result is None or self._statements[name].origin.op in PLACEHOLDERS or result in operands:
            return False
        return result.problem is not None or not any(isinstance(operand, Failed) for operand in operands)

    def _is_computed(self, ref: Ref) -> bool:
        value = self._get_value(ref)
        return isinstance(value, Failed) or (isinstance(value, Node) and bool(value.inputs))

    def _has_rank(self, ref: Ref) -> bool:
        try:
            return infer_input_type(
                self._graph_importer.program, self._body, ref, self._bindings, self._graph_importer.b.context
            )[0].ranked
        except DiagnosticError:
            return False
