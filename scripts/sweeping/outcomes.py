"""What can become of a class, and how logits are judged. Both releases of transformers import this."""

import inspect

import torch
import transformers

FINE = ("right", "absent")
FAULTS = ("wrong", "crash", "false alarm", "unchecked", "refused")
"""The other kinds are listed and are no fault: `not tiny`, `other code`."""


def first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def logits_of(model, batch):
    arguments = {name: value.clone() for name, value in batch.items()}
    if "use_cache" in inspect.signature(model.forward).parameters:
        arguments["use_cache"] = False
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = model.eval()(**arguments)
    logits = outputs.get("logits")
    return (logits if isinstance(logits, torch.Tensor) else outputs[0]).float()


def loaded(model_class, folder):
    model, outcome = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    computed = dict(model.named_buffers()) if transformers.__version__.startswith("4.") else {}
    outcome["missing_keys"] = [name for name in outcome["missing_keys"] if name not in computed]
    if faults := {kind: sorted(map(str, names))[:3] for kind, names in outcome.items() if names}:
        raise ValueError(f"it does not load cleanly: {faults}")
    for module in model.modules():
        if getattr(module, "use_fast_kernels", False):  # they need a GPU
            module.use_fast_kernels = False
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")
    return model


def difference(ours, theirs):
    """None if they agree."""
    if ours.shape != theirs.shape:
        return f"the logits are {list(ours.shape)}, not {list(theirs.shape)}"
    error = torch.where(ours == theirs, 0, ours - theirs).abs().max()
    return None if error <= 1e-4 * theirs.nan_to_num(0, 0, 0).abs().max() else f"the logits are off by {error:.1e}"
