"""Loading through transformers itself."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from porting.modeling.classes import Architecture
from porting.modeling.lock import ONE_MODEL_AT_A_TIME


@contextmanager
def _loading() -> Iterator[None]:
    """Alone, and without a progress bar."""
    with ONE_MODEL_AT_A_TIME:
        hook = transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
        try:
            yield
        finally:
            transformers.logging.set_tqdm_hook(hook)


@_loading()
def load_without_weights(
    folder: Path, architecture: Architecture, config: Any = None
) -> tuple[Any, dict[str, list[str]]]:
    """`from_pretrained` onto the meta device: it goes through every name and shape, and keeps no values.

    A folder that we did not write comes with the `config` that we built from it, so that it cannot name code to run.
    """
    is_ours = config is None
    loader = getattr(transformers, architecture.auto_class)
    if architecture.code and not is_ours:
        loader = architecture.model_class
    model, outcome = loader.from_pretrained(
        folder,
        config=config,
        device_map="meta",
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=is_ours and bool(architecture.code),
        use_kernels=False,
    )
    return model, {kind: sorted(map(str, names)) for kind, names in outcome.items() if names}


@_loading()
def load_from_tensors(
    architecture: Architecture, config: Any, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype, generation: Any
) -> Any:
    model = architecture.model_class.from_pretrained(
        None, config=config, state_dict=dict(tensors), dtype=dtype, use_kernels=False
    )
    if generation is not None:
        model.generation_config = transformers.GenerationConfig.from_dict(dict(generation))
    return model
