"""The shape of the code: imports move one way, and the core knows no model."""

import ast
import dataclasses
import gc
import re
import types
from collections import Counter

import pytest
import torch
from support import CASES, ROOT, Case, plan_of

# Each may import those before it.
ORDER = """
    version limits discovery findings errors rope publishable options unknown_settings report storage model_files tensors integrity containers pace processes forward
    reference rules maps sources quantised checkpoint
    overlays files modeling tokenizer hub inputs plan writer exporting checks jobs api cli
""".split()  # noqa: SIM905
NEVER = {
    "writer": {"plan", "modeling", "checkpoint", "sources"},
    "checks": {"hub", "writer"},
    "hub": {"sources", "modeling"},
}


def imports(path):
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_of(part):
    return [*(ROOT / "porting").glob(f"{part}.py"), *(ROOT / "porting").glob(f"{part}/**/*.py")]


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_those_before_it(part):
    names = [name.split(".") for path in files_of(part) for name in imports(path)]
    used = {name[1] for name in names if name[0] == "porting" and name[1:]}
    assert files_of(part) and used <= set(ORDER[: ORDER.index(part) + 1]) - NEVER.get(part, set())
    assert not any(name[0] == "model_maps" for name in names)
    assert part in ("modeling", "api") or not any(name[0] == "transformers" for name in names)


def test_every_part_has_its_place():
    assert {path.stem for path in (ROOT / "porting").glob("[a-z]*") if path.name != "py.typed"} == set(ORDER)


def test_maps_speak_only_the_rules_vocabulary():
    used = {
        name for path in (ROOT / "model_maps").rglob("*.py") for name in imports(path) if name.startswith("porting")
    }
    assert used and all(name.startswith(("porting.rules.", "porting.reference.")) for name in used)


def test_only_the_command_line_prints():
    printing = [path for part in ORDER[:-1] for path in files_of(part) if re.search(r"\bprint\(", path.read_text())]
    assert printing == []


MODELS = r"llama(?!\.cpp|3\")|llava|vicuna|qwen|mixtral|gpt(?!q)|ernie|glm|codegeex|\bclip\b|siglip|gemma|bert\b|deepseek|mm_"


def without_help_texts(path):
    """And without GGUF's two words for kinds of tokenizer."""
    return "" if path.name == "flags.py" else re.sub(r"(BYTE_LEVEL|SENTENCEPIECE) = .*", "", path.read_text())


def test_the_core_names_no_model():
    found = [
        (path.name, word)
        for path in (ROOT / "porting").rglob("*.py")
        for word in re.findall(rf"(?i)(?<![a-z])(?:{MODELS})", without_help_texts(path))
    ]
    assert found == []


def test_finding_a_source_names_no_format():
    text = "".join((ROOT / "porting/sources" / name).read_text() for name in ("__init__.py", "finding.py"))
    assert (
        re.findall(r"(?i)deepspeed|megatron|mindspore|paddle|fsdp|global_step|mp_rank|actor|latest_checkpoint", text)
        == []
    )


def source_nodes():
    for package in ("porting", "model_maps"):
        for path in (ROOT / package).rglob("*.py"):
            yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())))


def is_boolean(node):
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    is_cast = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("bool", "any", "all")
    return is_negation or is_cast or isinstance(node, ast.Compare)


def test_nothing_is_multiplied_by_a_boolean():
    products = [(p, n) for p, n in source_nodes() if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Mult)]
    assert [(p.name, n.lineno) for p, n in products if is_boolean(n.left) or is_boolean(n.right)] == []


def test_no_class_name_means_two_things():
    names = Counter(node.name for path, node in source_nodes() if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_plan_is_frozen_and_holds_no_model():
    plan = plan_of(Case(CASES / "llava-15-lora"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.tensors = {}
    pending, seen = [plan], set()
    while pending:
        value = pending.pop()
        assert not isinstance(value, torch.nn.Module)
        if id(value) not in seen and not isinstance(value, type | types.ModuleType | types.FunctionType):
            seen.add(id(value))
            pending += gc.get_referents(value)
    assert id(plan.bases[0]) in seen
