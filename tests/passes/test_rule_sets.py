"""Every rule is listed, and a workaround is in the group that its module names."""

import importlib
import pkgutil

import pytest

from batchconv import passes
from batchconv.passes.lowering_rules import LOWERING_RULES, select_lowering_rules
from batchconv.passes.rewriter import Rule, RuleSet
from batchconv.targets.target import WorkaroundGroup

MODULES = [
    importlib.import_module(module.name) for module in pkgutil.walk_packages(passes.__path__, "batchconv.passes.")
]
ALL_LOWERING_RULES = select_lowering_rules(set(WorkaroundGroup))


def find_instances(cls):
    return [value for module in MODULES for value in vars(module).values() if isinstance(value, cls)]


def test_every_rule_is_in_a_rule_set():
    defined = set(find_instances(Rule))
    listed = {rule for rule_set in [*find_instances(RuleSet), ALL_LOWERING_RULES] for rule in rule_set.rules}
    assert defined
    assert [rule.apply.__name__ for rule in defined - listed] == []


def test_no_rule_set_lists_a_rule_twice():
    for rule_set in [*find_instances(RuleSet), ALL_LOWERING_RULES]:
        assert len(set(rule_set.rules)) == len(rule_set.rules)


def test_a_lowering_rule_is_in_the_group_of_its_module():
    for group, rule in LOWERING_RULES:
        prefix = "legalize." if group is None else f"workarounds.{group.split('_')[0]}_"
        assert rule.apply.__module__.startswith(f"batchconv.passes.{prefix}"), rule.apply.__name__


@pytest.mark.parametrize("group", WorkaroundGroup)
def test_omitting_a_group_removes_only_its_rules(group):
    omitted = [rule for rule_group, rule in LOWERING_RULES if rule_group is group]
    expected = tuple(rule for rule in ALL_LOWERING_RULES.rules if rule not in omitted)
    assert omitted
    assert select_lowering_rules(set(WorkaroundGroup) - {group}).rules == expected
