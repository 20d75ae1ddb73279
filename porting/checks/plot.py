"""An error or a difference by layer, as a picture."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

from porting.checks.diagnosis import LAYER_TOLERANCE
from porting.errors import BadInput, EnvironmentFailure
from porting.findings import Check, Difference, layer_and_kind
from porting.options import PathLike


def check_can_plot(path: PathLike) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise EnvironmentFailure("--plot needs the package matplotlib: pip install matplotlib")
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf") or not Path(path).absolute().parent.is_dir():
        raise BadInput(f"--plot {path}: name a .png, .svg or .pdf file in a folder that exists.")


def plot(checks: list[Check], path: PathLike) -> bool:
    """False if no check could see the layers."""
    from matplotlib.figure import Figure

    layered = [check for check in checks if check.layers]
    if not layered:
        return False
    check = min(layered, key=lambda check: check.status != "failed")
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for kind in ("attention", "mlp"):
        errors = [max(error, 1e-9) for label, error in check.layers.items() if label.endswith(kind)]
        axes.semilogy(errors, marker="o", markersize=4, label=kind)
    axes.axhline(LAYER_TOLERANCE, color="grey", linestyle="--", label="above this is not noise")
    axes.locator_params(axis="x", integer=True)
    axes.set(
        xlabel="layer", ylabel="relative error of the sublayer's output", title=f"{check.name} check: {check.status}"
    )
    axes.legend()
    figure.savefig(path)
    return True


def plot_differences(differences: Mapping[str, Difference], path: PathLike) -> None:
    """One line for each kind of tensor. Of a layer's experts, the one that changed most counts."""
    from matplotlib.figure import Figure

    lines: dict[str, dict[int, float]] = {}
    for name, difference in differences.items():
        layer, kind = layer_and_kind(name)
        line = lines.setdefault(kind, {})
        place = -1 if layer is None else layer
        line[place] = max(difference.relative, line.get(place, 0))
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    for number, (kind, line) in enumerate(lines.items()):
        label = kind.lstrip("_").replace("$", r"\$")  # a name is text, not a formula
        axes.plot(list(line), list(line.values()), marker="os^"[number // 10 % 3], markersize=4, label=label)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="layer (-1: outside the layers)", ylabel="change, relative to the first", ylim=(0, None))
    figure.legend(loc="outside right upper", fontsize=8)
    figure.savefig(path)
