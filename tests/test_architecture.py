"""Data moves one way through the packages, and so do imports."""

import ast

import pytest
from support import ROOT

# Each may import those before it.
ORDER = """
    version limits findings errors rope publishable quiet options unknown_settings report storage model_files tensors integrity containers sources rules maps checkpoint
    overlays files modeling tokenizer hub inputs plan writer checks jobs api cli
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
    assert used and all(name.startswith("porting.rules.") for name in used)


def test_only_the_command_line_prints():
    printing = [path for part in ORDER[:-1] for path in files_of(part) if "print(" in path.read_text()]
    assert printing == []
