"""Opening a checkpoint that holds several trained parts, each with its own LoRA settings, as a map declares them."""

from porting.checkpoint import Checkpoint, without_wrappers
from porting.errors import BadInput, reading, some
from porting.inputs.opened import Inputs
from porting.overlays.adapter import PEFT_PREFIX, Adapter, separate
from porting.rules import Bundle, BundlePart
from porting.sources.base import Tensors


def bundle_of(inputs: Inputs, checkpoint: Checkpoint) -> Bundle | None:
    companions = [companion for dialect in inputs.dialects for companion in dialect.companions]
    bundles = [companion for companion in companions if isinstance(companion, Bundle)]
    return next((bundle for bundle in bundles if bundle.recognises(checkpoint.raw.settings or {})), None)


def base_of(bundle: Bundle, checkpoint: Checkpoint) -> str:
    with reading(checkpoint.label, "a run that names its base"):
        return str(bundle.base(checkpoint.raw.settings or {}))


def _taken(part: BundlePart, tensors: Tensors) -> Tensors:
    """Removes the part's tensors, and gives them under their new names."""
    taken = {}
    for old, new in part.prefixes.items():
        for name in [name for name in tensors if name.startswith(old)]:
            taken[new + name.removeprefix(old).removeprefix(PEFT_PREFIX)] = tensors.pop(name)
    return taken


def adapters_in(bundle: Bundle, checkpoint: Checkpoint) -> list[Adapter]:
    with reading(checkpoint.label, "a run that describes its parts"):
        parts = bundle.parts(checkpoint.raw.settings or {})
    left = {without_wrappers(name): tensor for name, tensor in checkpoint.tensors.items()}
    adapters = []
    for part in parts:
        if tensors := _taken(part, left):
            whole, adapter = separate(checkpoint.label, tensors, dict(part.lora) if part.lora else None)
            adapter.replacements = whole | adapter.replacements
            adapter.added_config = dict(part.config)
            adapters.append(adapter)
    if left:
        raise BadInput(f"{checkpoint.label}: {some(left, 3)} belongs to no known part. Leave it out with --drop.")
    return adapters
