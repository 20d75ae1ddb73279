"""Every rule and config entry of every built-in map is broken in turn. The default run must catch what matters."""

import itertools
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from support import (
    ALL_CASES,
    CASES,
    Case,
    load,
    plan_of,
    read_json,
    same_weights,
    weights,
    write_codegeex_mindspore,
    write_mindformers_core,
)

import porting
from porting import maps
from porting.checkpoint import without_wrappers
from porting.rules import COLUMNS, COPIES, ROWS, Alternating, Cut, Drop, Fused, PlusOne, RopePairs, Transposed
from porting.rules.rule import several

pytestmark = pytest.mark.slow


def bundled(*beginnings):
    return [Case(CASES / name) for name in ALL_CASES if name.startswith(beginnings)]


def sources_of(name, scratch):
    """Those with the most ranks come first, so that a rule is broken where its join matters."""
    cases = SOURCES[name](scratch)
    return sorted(cases, key=lambda case: -len(plan_of(case).checkpoint.raw.ranks))


SOURCES = {
    "meta": lambda scratch: bundled("meta"),
    "megatron": lambda scratch: bundled("megatron", "quiet-megatron"),
    "mindformers": lambda scratch: bundled("mindspore"),
    "mindformers-mcore": lambda scratch: [],
    "paddlenlp": lambda scratch: bundled("paddle-llama", "paddle-qwen"),
    "ernie": lambda scratch: bundled("paddle-ernie"),
    "chatglm": lambda scratch: bundled("codegeex2"),
    "codegeex": lambda scratch: bundled("codegeex-"),
    "codegeex-mindspore": lambda scratch: [],
    "llava": lambda scratch: bundled("llava"),
}


def test_every_map_is_broken_here():
    assert set(SOURCES) == {dialect.name for dialect in maps.installed()}


def rules_used(plan):
    """By the rule's place in the map: the shapes of the tensors that it takes."""
    dialect, facts = plan.checkpoint.dialect, plan.checkpoint.facts({k: v for k, v in plan.facts.items()})
    used = {}
    for name, tensor in plan.checkpoint.tensors.items():
        rule, _ = dialect.rule_for(without_wrappers(name), facts)
        if not isinstance(rule, Drop):
            used.setdefault(next(at for at, other in enumerate(dialect.rules) if other is rule), set()).add(tensor.shape)
    return used


def other_cuts(cut):
    cuts = [COPIES, ROWS, COLUMNS, Cut(0, whole_bias=True), Cut(-1)]
    cuts += [replace(cut, parts=(1,)), replace(cut, parts=(1, 1)), replace(cut, whole=None)]
    cuts += [replace(cut, whole_bias=not cut.whole_bias)]
    return [replace(other, some_ranks=cut.some_ranks) for other in dict.fromkeys(cuts) if other != cut]


def other_layouts(layout, parts):
    layouts = several(layout)
    for at in range(len(layouts)):
        yield layouts[:at] + layouts[at + 1 :]
    for added in (Transposed(), RopePairs(), PlusOne()):
        yield (*layouts, added)
    turned = tuple(step for step in layouts if step == Transposed())
    if parts == 2:
        yield from ((*turned, way) for way in (Alternating(), Fused((1, 1)), Fused((1, 1), groups=2)))
    if parts == 3:
        def qkv(facts):
            kv_heads = facts["num_key_value_heads" if "num_key_value_heads" in facts.table else "num_attention_heads"]
            return facts["num_attention_heads"], kv_heads, kv_heads

        yield from ((*turned, Fused(qkv, groups)) for groups in (1, 2))


def broken_rules(rules, at, used, has_ranks):
    """The kind of each break, and the rules that it changes by their places."""
    rule = rules[at]
    targets = several(rule.target)
    for order in list(itertools.permutations(targets))[1:]:
        yield "target", {at: replace(rule, target=order)}
    twins = [other for other in used if other != at and used[other] == used[at]]
    for other in twins:
        if len(several(rules[other].target)) == len(targets) and ("{e}" in str(rule.target)) == ("{e}" in str(rules[other].target)):
            try:
                yield "target", {at: replace(rule, target=rules[other].target), other: replace(rules[other], target=rule.target)}
            except porting.BadInput:
                continue  # one of the two has a number that the other lacks
    yield "target", {at: replace(rule, target=tuple(f"{target}_" for target in targets))}
    for layout in other_layouts(rule.layout, len(targets)):
        yield "layout", {at: replace(rule, layout=layout)}
    if has_ranks:
        for cut in other_cuts(rule.ranks):
            yield "ranks", {at: replace(rule, ranks=cut)}


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, 2 * value, value // 2]
    if isinstance(value, float):
        return [value * 10, value / 10]
    if isinstance(value, str):
        return [other for other in ("relu", "full", "default") if other != value]
    if isinstance(value, list):
        return [value[1:], [0], [item[::-1] if isinstance(item, list) else item + 1 for item in value]]
    if isinstance(value, dict):
        changed = [value | {key: other} for key in value if key != "model_type" for other in other_values(value[key])[:1]]
        return [None, *changed]
    return [4, {"rope_type": "linear", "factor": 2.0}]


class Judge:
    """Ports one source again and again. Plain transformers decides whether a break that got through changed the model."""

    def __init__(self, case, scratch):
        self.case, self.right, self.broken = case, scratch / "right", scratch / "broken"
        shutil.rmtree(self.right, ignore_errors=True)
        self.report = case.port(self.right)

    def outcome(self):
        for leftover in self.broken.parent.glob("broken*"):
            shutil.rmtree(leftover)
        try:
            self.case.port(self.broken)
        except porting.CheckFailed:
            return "caught by a check"
        except porting.BadInput:
            return "refused by the plan"
        return "harmless" if self.is_same_model() else "MISSED"

    def is_same_model(self):
        if not same_weights(weights(self.right), weights(self.broken)):
            return False
        if read_json(self.right / "config.json") == read_json(self.broken / "config.json"):
            return True
        right, broken = load(self.right), load(self.broken)
        context = min(model.config.get_text_config().max_position_embeddings for model in (right, broken))
        ids = torch.arange(3, 3 + min(context, 300))[None] * 7 % 90
        with torch.no_grad():
            error = (right(input_ids=ids).logits - broken(input_ids=ids).logits).abs().max()
        return error <= self.report.check("logits").measures["limit"] and self.case.error(self.broken) <= 2 * self.case.error(self.right) + 1e-4


@pytest.mark.parametrize("name", SOURCES)
def test_every_break_that_changes_the_model_is_caught(monkeypatch, record_property, tmp_path, name):
    dialect = maps.chosen(name)
    rules, config = list(dialect.rules), dict(dialect.config)
    monkeypatch.setattr(dialect, "known", "*")  # or a setting that is no longer read would stop the run
    outcomes, missed = Counter(), []
    done_rules, done_keys = set(), set()

    def attempt(kind, what, judge, **changes):
        with monkeypatch.context() as patch:
            for attribute, value in changes.items():
                patch.setattr(dialect, attribute, value)
            outcome = judge.outcome()
        outcomes[kind, outcome] += 1
        if outcome == "MISSED":
            missed.append((judge.case.folder.name, kind, what))

    for case in sources_of(name, tmp_path):
        plan = plan_of(case)
        monkeypatch.setattr(dialect, "recognises", lambda facts, fits=dialect.recognises: fits(facts))
        used, judge = rules_used(plan), Judge(case, tmp_path)
        for at in used.keys() - done_rules:
            for kind, changes in broken_rules(rules, at, used, len(plan.checkpoint.raw.ranks) > 1):
                attempt(kind, changes, judge, rules=[changes.get(place, rule) for place, rule in enumerate(rules)])
        done_rules |= used.keys()
        for key in config.keys() & plan.facts.keys():
            value = plan.facts[key].value
            if (key, type(value)) not in done_keys and not plan.facts[key].is_given:
                done_keys.add((key, type(value)))
                for other in other_values(value):
                    attempt("config", (key, other), judge, config=config | {key: other})
    print(name, dict(outcomes))
    print("UNUSED", [rule.source for at, rule in enumerate(rules) if at not in done_rules and not isinstance(rule, Drop)], config.keys() - {key for key, _ in done_keys})
    for m in missed: print("MISS", m)
    assert missed == []
