"""Rows of an embedding that were trained one by one: peft's trainable tokens."""

from porting.errors import ShapeError
from porting.overlays.adapter import Adapter
from porting.overlays.lora_settings import contradiction
from porting.tensors import LazyTensor, join


def trained_tokens(adapter: Adapter, module: str) -> list[int]:
    named = adapter.setting("trainable_token_indices") or adapter.setting("token_indices")
    if isinstance(named, dict):
        own = [tokens for ending, tokens in named.items() if module.endswith(ending)]
        named = (own or list(named.values()))[0]  # a tied head follows the embedding
    if not named or len(named) != adapter.token_rows[module].shape[0]:
        raise contradiction(adapter.label, f"trainable_token_indices does not list the tokens of {module}")
    return named


def with_rows(table: LazyTensor, tokens: list[int], rows: LazyTensor) -> LazyTensor:
    """Tokens that follow the table's last row make it longer."""
    rows, length = rows.cast(table.dtype), table.shape[0]
    pieces = []
    position = 0
    for token, row in sorted({token: row for row, token in enumerate(tokens)}.items()):
        if token < 0 or token > max(position, length):
            raise ShapeError(f"the base has {length} rows, and no file has those up to the trained token {token}")
        if token > position:
            pieces.append(table.narrow(0, position, token - position))
        pieces.append(rows.narrow(0, row, 1))
        position = token + 1
    if position < length:
        pieces.append(table.narrow(0, position, length - position))
    return join(pieces)
