"""The conversions that give a model's tensors the names and layouts which transformers 4 loads too."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, Transpose


def _adds_a_stray_prefix(conversion: Any, model: Any) -> bool:
    """Most prefixes that loading removes belong to some larger model. Only an encoder's own level must come back.

    transformers 4 has that level where the encoder stands alone or is borrowed, and not within its own family.
    """
    if not (isinstance(conversion, PrefixChange) and conversion.prefix_to_remove):
        return False
    if conversion.prefix_to_remove not in ("vision_model", "text_model"):
        return True
    if not conversion.scope_prefix:
        return False
    encoder = next(module for path, module in model.named_modules() if path.endswith(conversion.scope_prefix))
    return type(encoder).__module__ == type(model).__module__


def _always_turn(conversions: list[Any], model: Any) -> None:
    """Version 5 takes some stacks of experts either way round, by their shape, and so cannot tell for a square one."""
    if any(stack.ndim == 3 and stack.shape[1] == stack.shape[2] for stack in model.parameters()):
        return
    for conversion in conversions:
        for operation in getattr(conversion, "operations", None) or ():
            if isinstance(operation, Transpose):
                operation.check_dims = False


def conversions_for_saving(model: Any) -> list[Any]:
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    _always_turn(conversions, model)
    return [conversion for conversion in conversions if not _adds_a_stray_prefix(conversion, model)]
