"""CodeGeeX-13B as tensor-parallel ranks, whose names DeepSpeed uses too, or as a folder of `.npy` files."""

from porting.containers.numpy_files import read_npy
from porting.containers.torch_file import read_torch
from porting.errors import BadInput
from porting.sources.base import Format, Rank, RawCheckpoint, Request, counted, numbered_files, require_same
from porting.sources.state import leaves, training_args, weights_in

RANK = r"mp_rank_(\d+)(_\d+)?_model_states\.pt"
ARRAY = r"(backbone\..+)\.npy"
rank_file = "mp_rank_{:02d}_model_states.pt".format


def read(request: Request) -> RawCheckpoint | None:
    folder = request.folder
    if request.points_at(ARRAY):
        names = folder.files_like(ARRAY)
        files = folder.files(found[0] for found in names)
        arrays = {found[1]: read_npy(file) for found, file in zip(names, files)}
        return RawCheckpoint("codegeex", "CodeGeeX as .npy files", [Rank(folder.name, arrays)], files)
    if not request.points_at(RANK):
        return None
    example = folder.files_like(RANK)[0]
    if example[2]:
        raise BadInput(
            f"{folder}: this checkpoint uses pipeline parallelism ({example[0]}), and its files do not say how the "
            "stages fit. Save whole weights from the training code, then port those."
        )
    if not any("topQueryEmbedding" in path for path in leaves(read_torch(folder.file(example[0])), example[0])):
        return None
    files = numbered_files(folder, RANK, rank_file)
    states = [read_torch(file) for file in files]
    require_same("iteration", [(file, state.get("iteration")) for file, state in zip(files, states)])
    models = [{key: state[key] for key in ("module", "model") if key in state} for state in states]
    found = [weights_in(model, file) for file, model in zip(files, models)]
    return RawCheckpoint(
        "codegeex",
        f"CodeGeeX, {counted(len(files), 'rank')}",
        [Rank(file.name, tensors) for file, (tensors, _, _) in zip(files, found)],
        files,
        training_args(states[0]),
        rank_file=rank_file,
        nesting=found[0][1],
        dropped=found[0][2],
        shares={str(file): tensors for file, (tensors, _, _) in zip(files, found)},
    )


FORMAT = Format("CodeGeeX", "CodeGeeX-13B's tensor-parallel ranks and .npy folders", f"{RANK}|{ARRAY}", read)
