"""From bytes to named lazy tensors and plain values. Nothing here knows of ranks or models."""

from typing import Any, Literal

from porting.containers.gguf_file import MAGIC as GGUF_MAGIC
from porting.containers.gguf_file import read_gguf
from porting.containers.mindspore_file import read_mindspore
from porting.containers.numpy_files import read_paddle
from porting.containers.safetensors_file import read_safetensors
from porting.containers.torch_file import LEGACY_MAGIC, read_torch
from porting.errors import damaged
from porting.storage import File
from porting.storage.parts import ZIP_MAGIC

Kind = Literal["torch", "safetensors", "paddle", "mindspore", "gguf"]


def kind_of(file: File) -> Kind:
    head = file.bytes_at(0, min(file.size, 64))
    if head.startswith(GGUF_MAGIC):
        return "gguf"
    if head[8:9] == b"{" and not any(head[4:8]):
        return "safetensors"
    if head.startswith(ZIP_MAGIC) or LEGACY_MAGIC in head:
        return "torch"
    if head[0] == 0x80:
        return "paddle"
    if head[0] == 0x0A and 0x0A in head[2:7]:
        return "mindspore"
    raise damaged(file, "it is damaged or encrypted, or no torch, safetensors, Paddle, MindSpore or GGUF file")


def read_file(file: File) -> Any:
    """What a file holds, whatever its name says."""
    match kind_of(file):
        case "torch":
            return read_torch(file)
        case "safetensors":
            return read_safetensors(file)[0]
        case "paddle":
            return read_paddle(file)
        case "mindspore":
            return read_mindspore(file)
        case "gguf":
            return read_gguf(file).tensors
