"""MindSpore's `.ckpt`: one file, or rank folders with their strategy files."""

from itertools import product

import yaml

from porting.containers.mindspore_file import Sharding
from porting.exporting.blueprint import Blueprint, Form, Held
from porting.writer.frames import Frame
from porting.writer.mindspore_file import mindspore_frame, strategy_frame


def _sharding(held: Held, ranks: int) -> Sharding:
    device_axes = [0 if axis == held.axis else -1 for axis in range(len(held.whole))]
    return Sharding([1, ranks], device_axes, shard_step=0, shard_size=0, is_regular=True)


def frames(blueprint: Blueprint) -> dict[str, Frame]:
    order = blueprint.order
    files: dict[str, Frame] = {"run.yaml": [yaml.safe_dump(blueprint.settings, sort_keys=False).encode()]}
    if order.tensor_ranks == order.stages == 1:
        return files | {"model.ckpt": mindspore_frame(blueprint.share())}
    for rank, (stage, _) in enumerate(product(range(order.stages), range(order.tensor_ranks))):
        share = blueprint.share(stage)
        placements = {name: _sharding(blueprint.tensors[name], order.tensor_ranks) for name in share}
        files[f"checkpoint/rank_{rank}/checkpoint_{rank}.ckpt"] = mindspore_frame(share)
        files[f"strategy/ckpt_strategy_rank_{rank}.ckpt"] = strategy_frame(stage, placements)
    return files


FORMS = (Form("mindspore", frames),)
