"""From `--to` and the counts of ranks to the frames of the files. What a format cannot hold is refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from porting import maps
from porting.discovery import offered_as
from porting.errors import BadInput, did_you_mean, some
from porting.exporting.blueprint import Form, blueprint_of
from porting.modeling.computation import flat_config
from porting.options import Options
from porting.plan import Plan
from porting.rules import Order, Target
from porting.rules.blame import map_code
from porting.tensors import dtype_name
from porting.writer.frames import Frame

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
ROPE_FACTOR = "rope_factor"


@dataclass(frozen=True)
class Ordered:
    frames: dict[str, Frame]
    loading: str


@cache
def all_forms() -> dict[str, Form]:
    return {form.name: form for forms in offered_as("FORMS", "porting.exporting") for form in forms}


def form_named(name: str) -> Form:
    if name not in all_forms():
        raise BadInput(f"--to {name} is none of {', '.join(all_forms())}.{did_you_mean(name, all_forms())}")
    return all_forms()[name]


def variant_keys(form: Form) -> set[str]:
    targets = [target for target in maps.offered(Target) if form.name in target.formats]
    return {ROPE_FACTOR, *(key for target in targets for key in target.variants)}


def _targets_for(architecture: str) -> list[Target]:
    return [target for target in maps.offered(Target) if architecture in target.architectures]


def other_formats(form: Form, architecture: str) -> str:
    others = [f"--to {name}" for target in _targets_for(architecture) for name in target.formats if name != form.name]
    if not others:
        return "No other format has this class, unless --like gives one with a map."
    return f"The nearest with this class: {', '.join(others)}."


def _target(form: Form, architecture: str) -> Target:
    if target := next((target for target in _targets_for(architecture) if form.name in target.formats), None):
        return target
    raise BadInput(f"--to {form.name} cannot hold a {architecture}. {other_formats(form, architecture)}")


def _require_divides(flag: str, ranks: int, counts: Mapping[str, int], cannot: str) -> None:
    common = math.gcd(*counts.values()) or 1
    if common % ranks == 0:
        return
    uneven = some(f"{key} = {count}" for key, count in counts.items() if count % ranks)
    working = [number for number in range(1, common + 1) if common % number == 0]
    nearest = min(working, key=lambda number: abs(number - ranks))
    cause = f"it does not divide {uneven}" if uneven else cannot
    raise BadInput(f"{flag} {ranks}: {cause}. The nearest that works is {flag} {nearest}.")


def _require_even_split(form: Form, target: Target, order: Order) -> None:
    cannot = f"--to {form.name} does not cut a {order.architecture} that way"
    layers = {"num_hidden_layers": order["num_hidden_layers"]} if form.has_stages else {}
    experts = {key: order[key] for key in EXPERT_COUNTS if form.has_expert_ranks and order.config.get(key)}
    _require_divides("--tensor-parallel", order.tensor_ranks, target.divided(order), cannot)
    _require_divides("--pipeline-parallel", order.stages, layers, cannot)
    _require_divides("--expert-parallel", order.expert_ranks, experts, cannot)


def _variants(target: Target, options: Options) -> dict[str, str]:
    variants = {key: options.set.get(key, values[0]) for key, values in target.variants.items()}
    for key, value in variants.items():
        if value not in target.variants[key]:
            raise BadInput(f"--set {key}={value}: use {' or '.join(target.variants[key])}.")
    return variants


def _require_rope_factor_applied(target: Target, order: Order, options: Options) -> None:
    """Our check reads the files as they are meant, so it cannot see what the framework's code passes over."""
    factor, confirmed = (order["rope_scaling"] or {}).get("factor", 1), options.set.get(ROPE_FACTOR)
    if confirmed is not None and confirmed != factor:
        raise BadInput(f"--set {ROPE_FACTOR}={confirmed} can only confirm SOURCE's factor, which is {factor:g}.")
    if confirmed is None and (instead := target.ignores_rope_factor(order)):
        raise BadInput(
            f"--to {order.format}: SOURCE scales RoPE by {factor:g}, but {instead}. That gives a wrong model with no "
            f"error. If the code that will load it applies {factor:g}, say so with --set {ROPE_FACTOR}={factor:g}."
        )


def ordered(form: Form, plan: Plan, options: Options) -> Ordered:
    architecture = plan.architecture
    target = _target(form, architecture.name)
    order = Order(form.name, architecture.name, flat_config(architecture, plan.config), dtype_name(plan.dtype))
    order = replace(
        order,
        tensor_ranks=options.tensor_parallel or 1,
        stages=options.pipeline_parallel or 1,
        expert_ranks=options.expert_parallel or 1,
        variants=_variants(target, options),
    )
    with map_code("described an export"):
        _require_even_split(form, target, order)
        _require_rope_factor_applied(target, order, options)
        blueprint = blueprint_of(plan, target, order)
        loading = target.loading(order, blueprint.settings)
    return Ordered(form.frames(blueprint), loading)
