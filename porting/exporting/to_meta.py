"""Meta's `consolidated` files."""

from pathlib import PurePath

from porting.exporting.blueprint import Blueprint, Form
from porting.sources.meta import rank_file
from porting.writer.frames import Frame, json_frame
from porting.writer.torch_file import torch_frame


def frames(blueprint: Blueprint) -> dict[str, Frame]:
    names = map(rank_file, range(blueprint.order.tensor_ranks))
    ranks = {name: torch_frame(blueprint.share(), PurePath(name).stem) for name in names}
    return ranks | {"params.json": json_frame(blueprint.settings)}


FORMS = (Form("meta", frames, has_stages=False),)
