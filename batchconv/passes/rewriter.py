"""Rules, and the sweep that applies them to a fixed point."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from batchconv.builder.array_builder import Builder
from batchconv.builder.context import Context, Pass, ReplacementHistory
from batchconv.diagnostics import ConversionError, DiagnosticError, Problem
from batchconv.ir import Graph, Model, Node
from batchconv.ir.dims import are_compatible

type RewriteFunction = Callable[[Builder, Node], Node | None]

_QUANT = operator.attrgetter("type.quant")
_MAX_SWEEPS = 64
_MAX_FUSION_SWEEPS = 8  # use counts lag by one sweep, so a long chain could enable one fusion per sweep


class Named(Protocol):
    @property
    def name(self) -> str: ...


class Rule(NamedTuple):
    """`apply` inspects a node's operands and returns an equal value, or None. It mutates nothing."""

    apply: RewriteFunction
    op_names: frozenset[str]  # if empty, the rule is tried on every op
    quantized: bool  # if set, it sees only quantized nodes, and must return the node's exact type; otherwise never


class RuleSet(NamedTuple):
    step: Pass  # the pass under which `--explain` counts these rules
    rules: tuple[Rule, ...]  # in priority order


def rewrite_rule(*ops: Named | type, quantized: bool = False) -> Callable[[RewriteFunction], Rule]:
    """Declare a rule for `ops`, which are ops or op classes. It runs only if a `RuleSet` lists it."""
    return lambda apply: Rule(apply, frozenset(op.name for op in ops), quantized)  # type: ignore[union-attr]


def is_quantized(node: Node) -> bool:
    """Return whether `node`, or an operand of the op that computes it, has quantization parameters."""
    return node.type.quant is not None or any(map(_QUANT, node.producer.inputs))


class _Matcher:
    """Applies the first matching rule among those whose `quantized` flag has the given value."""

    def __init__(self, rule_sets: Sequence[RuleSet], quantized: bool, fired: defaultdict[str, int]) -> None:
        self.rules = [(step, rule) for step, rules in rule_sets for rule in rules if rule.quantized == quantized]
        self._by_op: dict[str, list[tuple[Pass, RewriteFunction]]] = {}
        self._fired = fired

    def simplify(self, b: Builder, node: Node) -> Node | None:
        if (rules := self._by_op.get(name := node.op.name)) is None:
            rules = [(step, rule) for step, (rule, names, _) in self.rules if name in names or not names]
            self._by_op[name] = rules
        if not node.type.ranked and not node.op.elementwise:
            return None
        for step, rule in rules:
            if (replacement := rule(b, node)) is not None:
                if node.type.ranked != replacement.type.ranked:
                    continue  # the rule treated an unknown rank as rank 0
                assert replacement.dtype == node.dtype and are_compatible(replacement.shape, node.shape), (
                    rule,
                    node,
                    replacement,
                )
                self._fired[rule.__name__] += 1
                b.remarks.record_applied(step, rule.__name__)
                return replacement
        return None


class _Rewriter:
    def __init__(self, rule_sets: Sequence[RuleSet], context: Context) -> None:
        self._context = context
        self._is_fusion = any(rules.step is Pass.FUSE for rules in rule_sets)
        self._fired: defaultdict[str, int] = defaultdict(int)
        self.simplify = _Matcher(rule_sets, False, self._fired).simplify
        quantized_matcher = _Matcher(rule_sets, True, self._fired)
        self._simplify_quantized = quantized_matcher.simplify if quantized_matcher.rules else None

    def rewrite_to_fixed_point(
        self, graph: Graph, lineage: ReplacementHistory, outer: tuple[Builder, Node] | None = None
    ) -> Graph:
        for sweep in range(1, _MAX_SWEEPS):
            self._fired.clear()
            rebuilt = self._run_sweep(graph, outer)
            if all(map(operator.is_, rebuilt, rebuilt.values())):
                return graph
            lineage.append(rebuilt)
            graph = graph.remap(rebuilt)
            if self._is_fusion and sweep == _MAX_FUSION_SWEEPS:
                return graph
        raise AssertionError(f"rules did not converge within {_MAX_SWEEPS} sweeps: {dict(self._fired)}")

    def _run_sweep(self, graph: Graph, outer: tuple[Builder, Node] | None) -> dict[Node, Node]:
        b = Builder(self._context, self.simplify)
        b.graph, b.outer = graph, outer
        rebuilt: dict[Node, Node] = {}
        problems: list[Problem] = []
        for node, uses in graph.use_counts.items():
            new = node
            if node.inputs:
                b.origin = node.origin
                inputs = tuple(map(rebuilt.__getitem__, node.inputs))
                try:
                    new = self._rebuild(b, node, inputs)
                except DiagnosticError as error:
                    problems.append(error.to_problem(node.origin))
                uses -= new in inputs  # the node itself was one of that operand's uses
            rebuilt[node] = new
            b.use_counts[new] += uses
        if problems:
            raise ConversionError(problems)
        return rebuilt

    def _rebuild(self, b: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        op = node.op
        if old := op.subgraphs:
            new = tuple(self.rewrite_to_fixed_point(subgraph, [], (b, node)) for subgraph in old)
            op = op if new == old else op.replace_subgraphs(*new)
        unchanged = op is node.op and inputs == node.inputs
        if self._simplify_quantized and is_quantized(node):
            declared = node if unchanged else b.create_node(op, inputs, node.type)
            replacement = self._simplify_quantized(b, declared) or declared
            assert replacement.type.quant == node.type.quant, (node, replacement)
            return replacement
        if op.has_declared_type or node.type.quant or any(map(_QUANT, inputs)):
            # Quantization parameters are chosen, not inferred, so these nodes stay as they were declared.
            return node if unchanged else b.create_node(op, inputs, node.type)
        return b.rewrite_node(node) if unchanged else b.emit(op, *inputs)


def rewrite(
    graph: Graph, rule_sets: Sequence[RuleSet], context: Context, lineage: ReplacementHistory | None = None
) -> Graph:
    """Apply `rule_sets` to `graph` and its nested graphs until a fixed point is reached."""
    return _Rewriter(rule_sets, context).rewrite_to_fixed_point(graph, [] if lineage is None else lineage)


def rewrite_model(model: Model, rule_sets: Sequence[RuleSet], context: Context, lineage: ReplacementHistory) -> Model:
    return model.map_signatures(lambda graph: rewrite(graph, rule_sets, context, lineage))


def create_builder(rule_sets: Sequence[RuleSet], context: Context) -> Builder:
    """Return a builder that applies `rule_sets` only to the nodes that it emits."""
    return Builder(context, _Rewriter(rule_sets, context).simplify)
