"""The error by layer, as a picture."""

import importlib.util
from pathlib import Path

from porting.checks.diagnosis import LAYER_TOLERANCE
from porting.errors import BadInput, EnvironmentFailure
from porting.findings import Check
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
