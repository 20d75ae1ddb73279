"""Paddle's `.pdparams` files, as `save_pretrained` names them."""

from itertools import product

from porting.exporting.blueprint import Blueprint, Form
from porting.writer.frames import Frame, json_frame
from porting.writer.numpy_files import paddle_frame


def frames(blueprint: Blueprint) -> dict[str, Frame]:
    order, files = blueprint.order, {}
    for rank, stage in product(range(order.tensor_ranks), range(order.stages)):
        parts = [f"tp{rank:02d}"] if order.tensor_ranks > 1 else []
        parts += [f"pp{stage:02d}"] if order.stages > 1 else []
        name = f"model_state.{'_'.join(parts)}.pdparams" if parts else "model_state.pdparams"
        files[name] = paddle_frame(blueprint.share(stage))
    return files | {"config.json": json_frame(blueprint.settings)}


FORMS = (Form("paddle", frames),)
