"""A first map for a model that has none, guessed from names and shapes."""

import re
from difflib import SequenceMatcher

from porting.errors import BadInput
from porting.plan.result import Plan
from porting.rules.names import folded
from porting.tensors import Shape

Shapes = dict[str, dict[str, Shape]]
"""By module, folded by layer: the shape of its weight and of its bias."""


def _modules(shapes: dict[str, Shape]) -> Shapes:
    modules: Shapes = {}
    for name, shape in shapes.items():
        module, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", folded(name), re.DOTALL).groups()  # type: ignore[union-attr]
        modules.setdefault(module, {})[suffix] = shape
    return modules


def _main(parts: dict[str, Shape]) -> Shape:
    return max(parts.values(), key=len)


def _fits(source: str, target: str, ours: Shape, theirs: Shape) -> bool:
    return source.count("{") == target.count("{") and theirs in (ours, ours[::-1])


def draft_map(plan: Plan) -> str:
    if not (plan.target and plan.architecture):
        raise BadInput("A map is drafted against a model: give that model's transformers config with --config.")
    sources = _modules({name: tensor.shape for name, tensor in plan.checkpoint.tensors.items()})
    targets = _modules({name: tensor.shape for name, tensor in plan.target.disk.items()})
    pairs = [(s, t) for s in sources for t in targets if _fits(s, t, _main(sources[s]), _main(targets[t]))]
    chosen: dict[str, str] = {}
    for source, target in sorted(pairs, key=lambda pair: -SequenceMatcher(None, *pair).ratio()):
        if source not in chosen and target not in chosen.values():
            chosen[source] = target

    lines = []
    for source, parts in sources.items():
        shape, target = _main(parts), chosen.get(source, "")
        if not target:
            doubt = f"nothing has the shape {list(shape)}: is it fused, or no part of the model?"
            lines.append(f"Rule({source!r}, (), doubt={doubt!r})")
            continue
        rivals = [t for s, t in pairs if s == source and t != target] + [
            s for s, t in pairs if t == target and s != source
        ]
        doubts = [f"{', '.join(rivals[:3])} would fit too"] if rivals and source != target else []
        if len(shape) == 2 and shape[0] == shape[1]:
            doubts.append("it is square, so it may be transposed")
        if re.search(r"q_proj|k_proj|query|key|qkv|c_attn|gate_up", target):
            doubts.append("shapes do not show the order of its rows (RoPE, fused parts)")
        turned = shape != _main(targets[target])
        suffixes = (
            ("", "") if parts.keys() & targets[target].keys() else (next(iter(parts)), next(iter(targets[target])))
        )
        arguments = [repr(source + suffixes[0]), repr(target + suffixes[1]), *["layout=Transposed()"] * turned]
        arguments += [f"doubt={'; '.join(doubts)!r}"] * bool(doubts)
        lines.append(f"Rule({', '.join(arguments)})")
    tied = {folded(alias).removesuffix(".weight") for alias in plan.target.ties}
    unfilled = [
        f"    # Nothing fills {t!r} {list(_main(targets[t]))}.\n" for t in targets if t not in {*chosen.values(), *tied}
    ]
    return (
        '"""A drafted map. Check each rule that has a `doubt`, then remove that argument; see docs/maps.md."""\n\n'
        "from porting.rules import Dialect, Rule, Transposed\n\n"
        'MAP = Dialect(\n    "drafted",\n'
        + "".join(f"    {line},\n" for line in lines)
        + "".join(unfilled)
        + f"    architecture={plan.architecture.name!r},\n)\n"
    )
