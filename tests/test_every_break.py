"""Every rule and config entry of every built-in map is broken in turn. The default run must catch what matters."""

import itertools
import json
import pickle
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from support import (
    ALL_CASES,
    CASES,
    Case,
    edit_json,
    edit_torch,
    load,
    megatron_shard,
    one_tensor_for_each_expert,
    plan_of,
    read_json,
    rewrite_gguf,
    same_weights,
    weights,
    write_codegeex_mindspore,
    write_mindformers_core,
    write_mindspore,
)

import porting
from porting import maps
from porting.checkpoint import without_wrappers
from porting.rules import COLUMNS, COPIES, ROWS, Alternating, Cut, Drop, Fused, PlusOne, RopePairs, Transposed
from porting.rules.rule import several

pytestmark = pytest.mark.slow


def bundled(*beginnings):
    return [Case(CASES / name) for name in ALL_CASES if name.startswith(beginnings)]


def rearranged(name, scratch, write, *flags):
    """A bundled case's model and logits, in a layout that no case has."""
    original, folder = Case(CASES / name), scratch / f"{name}-{write.__name__}"
    folder.mkdir()
    shutil.copy(original.reference, folder)
    write(original, folder)
    (folder / "case.json").write_text(json.dumps(original.record | {"args": ["source", *flags]}))
    return Case(folder)


def write_unfused_ernie(original, folder):
    (folder / "source").mkdir()
    shutil.copy(original.file("config.json"), folder / "source")
    for number, rank in enumerate(plan_of(original).checkpoint.raw.ranks):
        arrays = {}
        for name, tensor in rank.tensors.items():
            parts = ("gate_proj", "up_proj") if "up_gate_proj" in name else ("",)
            for part, values in zip(parts, tensor.read().float().chunk(len(parts), -1)):
                arrays[name.replace("up_gate_proj", part)] = values.contiguous().numpy()
        (folder / f"source/model_state.tp{number:02d}.pdparams").write_bytes(pickle.dumps(arrays, protocol=4))


def write_stacked_w(original, folder):
    (folder / "source").mkdir()
    shutil.copy(original.file("*.yaml"), folder / "source")
    tensors = plan_of(original).checkpoint.tensors
    write_mindspore(folder / "source/model.ckpt", {name.replace("w_qkv", "w"): t.read() for name, t in tensors.items()})


def write_experts_on_two_tensor_ranks(original, folder):
    states = []
    edit_torch(shutil.copy(original.file("model_optim_rng.pt"), folder / "first.pt"), states.append)
    common = {key: states[0][key] for key in ("args", "checkpoint_version", "iteration")}
    vars(common["args"]).update(
        tensor_model_parallel_size=2, expert_tensor_parallel_size=2, expert_model_parallel_size=1
    )
    for rank in range(2):
        shards = {
            name: megatron_shard(name, t.read(), rank) for name, t in plan_of(original).checkpoint.tensors.items()
        }
        (folder / f"source/mp_rank_{rank:02d}").mkdir(parents=True)
        torch.save(common | {"model": shards}, folder / f"source/mp_rank_{rank:02d}/model_optim_rng.pt")


def write_recorded_heads(original, folder):
    shutil.copytree(original.source, folder / "source")
    edit_torch(
        folder / "source/mp_rank_00_model_states.pt", lambda saved: saved.update(args={"num_attention_heads": 6})
    )


def write_llama4_text(original, folder):
    (folder / "source").mkdir()
    params = read_json(original.file("params.json"))
    del params["vision_args"]
    (folder / "source/params.json").write_text(json.dumps(params))
    for file in original.source.glob("*.pth"):
        state = torch.load(file, weights_only=False)
        torch.save(
            {name: t for name, t in state.items() if not name.startswith("vision_")}, folder / "source" / file.name
        )
    save_file({"input_ids": torch.arange(14)[None], "logits": torch.zeros(1, 14, 1)}, folder / "reference.safetensors")


def write_norms_inside(original, folder):
    """As Transformer Engine names them."""
    shutil.copytree(original.source, folder / "source")

    def inside(name):
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        return name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")

    for file in folder.rglob("model_optim_rng.pt"):
        edit_torch(file, lambda saved: saved.update(model={inside(name): t for name, t in saved["model"].items()}))


def write_ministral(original, folder):
    shutil.copytree(original.source, folder / "source")
    edit_json(folder / "source/params.json", sliding_window=[None, 4])


def write_early_mixtral(original, folder):
    rewrite_gguf(original.source, folder / "source", tensors=one_tensor_for_each_expert)


SOURCES = {
    "gguf": lambda scratch: [*bundled("quant-gguf"), rearranged("quant-gguf-mixtral-spm", scratch, write_early_mixtral)],
    "meta": lambda scratch: [*bundled("meta"), rearranged("meta-mistral", scratch, write_ministral)],
    "megatron": lambda scratch: [
        *bundled("megatron", "quiet-megatron"),
        rearranged("megatron-mixtral-ep2", scratch, write_experts_on_two_tensor_ranks),
    ],
    "mindformers": lambda scratch: [
        *bundled("mindspore"),
        rearranged("mindspore-llama-concat-stacked-fp16", scratch, write_stacked_w, "--set", "mindformers_version=1.3.2"),
    ],
    "mindformers-mcore": lambda scratch: [rearranged("megatron-qwen3-tied", scratch, write_mindformers_core)],
    "paddlenlp": lambda scratch: bundled("paddle-llama", "paddle-qwen"),
    "ernie": lambda scratch: [*bundled("paddle-ernie"), rearranged("paddle-ernie-moe-tp2-mtp", scratch, write_unfused_ernie)],
    "chatglm": lambda scratch: bundled("codegeex2"),
    "codegeex": lambda scratch: [rearranged("codegeex-tp2", scratch, write_recorded_heads), *bundled("codegeex-fused")],
    "codegeex-mindspore": lambda scratch: [
        rearranged("codegeex-tp2", scratch, write_codegeex_mindspore, "--set", "num_attention_heads=6")
    ],
    "llava": lambda scratch: bundled("llava"),
    "llava-siglip": lambda scratch: bundled("kin-llava-onevision", "kin-llava-siglip"),
    "pixtral": lambda scratch: bundled("kin-pixtral", "kin-mistral"),
    "llama4": lambda scratch: bundled("kin-llama4"),
    "llama4-text": lambda scratch: [rearranged("kin-llama4-vision-mp2", scratch, write_llama4_text)],
    "megatron-deepseek": lambda scratch: bundled("stack-megatron-deepseek"),
    "megatron-glm": lambda scratch: bundled("stack-bridge-glm"),
    "megatron-qwen2-moe": lambda scratch: bundled("stack-megatron-qwen2-moe"),
    "megatron-gpt2": lambda scratch: [*bundled("stack-megatron-gpt2"), rearranged("stack-megatron-gpt2-tp2", scratch, write_norms_inside)],
    "neox": lambda scratch: bundled("stack-neox"),
    "torchtitan": lambda scratch: bundled("stack-titan"),
    "litgpt": lambda scratch: bundled("stack-litgpt"),
    "qwen1": lambda scratch: bundled("kin-qwen1"),
    "internlm2": lambda scratch: bundled("kin-internlm2"),
    "baichuan": lambda scratch: bundled("kin-baichuan"),
    "minicpm": lambda scratch: bundled("kin-minicpm"),
}  # fmt: skip


def sources_of(name, scratch):
    """Those with the most ranks come first, so that a rule is broken where its join matters."""
    return sorted(SOURCES[name](scratch), key=lambda case: -len(plan_of(case).checkpoint.raw.ranks))


def rules_used(plan):
    """By the rule's place in the map: the shapes of the tensors that it takes, in the join or after it."""
    checkpoint, used = plan.checkpoint, {}
    places = {id(rule): at for at, rule in enumerate(checkpoint.dialect.rules)}
    for tensors in (checkpoint.tensors, checkpoint.shards[0]):
        facts = replace(checkpoint, tensors=tensors).facts(plan.facts)
        for name in tensors:
            rule, _ = checkpoint.dialect.rule_for(without_wrappers(name), facts)
            if not isinstance(rule, Drop):
                used.setdefault(places[id(rule)], set()).add(checkpoint.tensors[name].shape)
    return used


def test_every_rule_and_entry_of_every_map_is_reached(tmp_path):
    assert set(SOURCES) == {dialect.name for dialect in maps.installed()}
    rules, entries = set(), set()
    for name in SOURCES:
        dialect = maps.chosen(name)
        for plan in map(plan_of, SOURCES[name](tmp_path)):
            rules |= {id(dialect.rules[at]) for at in rules_used(plan)}
            entries |= {(key, id(dialect.config[key])) for key in dialect.config.keys() & plan.facts.keys()}
    missed = {}
    for dialect in maps.installed():  # maps share the very objects of their common rules and entries
        missed[dialect.name] = [rule.source for rule in dialect.rules if rule.target and id(rule) not in rules]
        missed[dialect.name] += [key for key, entry in dialect.config.items() if (key, id(entry)) not in entries]
    assert {name: entries for name, entries in missed.items() if entries} == {}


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
    if rule.beside:
        yield "target", {at: replace(rule, beside=replace(rule.beside, place=2 if rule.beside.place == 0 else -1))}
    twins = [other for other in used if other != at and used[other] == used[at]]
    for other in twins:
        if len(several(rules[other].target)) == len(targets) and ("{e}" in str(rule.target)) == (
            "{e}" in str(rules[other].target)
        ):
            try:
                yield (
                    "target",
                    {at: replace(rule, target=rules[other].target), other: replace(rules[other], target=rule.target)},
                )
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
        changed = [item + 1 if isinstance(item, int) else item[::-1] for item in value]
        return [value[1:], [0], value[::-1], changed]
    if isinstance(value, dict):
        changed = [
            value | {key: other} for key in value if key != "model_type" for other in other_values(value[key])[:1]
        ]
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
        """Some changes cancel, such as a constant on all of a router's rows. So it is judged by what it computes."""
        same_config = read_json(self.right / "config.json") == read_json(self.broken / "config.json")
        if same_config and same_weights(weights(self.right), weights(self.broken)):
            return True
        right, broken = load(self.right), load(self.broken)
        if right.config.get_text_config().vocab_size > broken.config.get_text_config().vocab_size:
            return False
        context = min(model.config.get_text_config().max_position_embeddings for model in (right, broken))
        tokens = torch.randperm(right.config.get_text_config().vocab_size, generator=torch.Generator().manual_seed(0))
        limit = self.report.check("logits").measures["limit"]
        with torch.no_grad():
            for ids in tokens.split(context):
                expected = right(input_ids=ids[None]).logits
                if (broken(input_ids=ids[None]).logits[..., : expected.shape[-1]] - expected).abs().max() > limit:
                    return False
        return self.case.error(self.broken) <= self.case.error(self.right) + limit


@pytest.mark.parametrize("name", SOURCES)
def test_every_break_that_changes_the_model_is_caught(monkeypatch, tmp_path, name):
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
    print(f"Breaks of {name}: {dict(outcomes)}")  # shown by -rP
    assert missed == []
    assert {"target", "layout", "config"} <= {kind for kind, outcome in outcomes if outcome == "caught by a check"}
