"""transformers loads only from a path. A folder elsewhere gets a local one with its names and shapes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from porting.containers.safetensors_file import header_for
from porting.model_files import WEIGHTS, loaded_files
from porting.plan import Plan
from porting.storage import Folder, LocalFolder


@contextmanager
def on_this_machine(folder: Folder, found: Plan | None) -> Iterator[Path]:
    """The weights are a hole in a sparse file, since the load check puts them on the meta device."""
    if isinstance(folder, LocalFolder) or found is None:
        yield Path(folder.path)
        return
    tensors = found.checkpoint.tensors
    with tempfile.TemporaryDirectory() as scratch:
        for name in loaded_files(folder):
            if not WEIGHTS.fullmatch(name):
                Path(scratch, name).parent.mkdir(exist_ok=True)
                Path(scratch, name).write_bytes(folder.file(name, may_be_empty=True).content())
        weights, header = Path(scratch, "model.safetensors"), header_for(tensors)
        weights.write_bytes(header)
        os.truncate(weights, len(header) + sum(tensor.nbytes for tensor in tensors.values()))
        yield Path(scratch)
