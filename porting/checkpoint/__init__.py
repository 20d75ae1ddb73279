"""A checkpoint: whole tensors under the source's own names, with all that is known of its settings."""

from porting.checkpoint.joining import join_ranks
from porting.checkpoint.settings import Level, Settings
from porting.checkpoint.whole import Change, Checkpoint, Naming, without_wrappers

__all__ = ["Change", "Checkpoint", "Level", "Naming", "Settings", "join_ranks", "without_wrappers"]
