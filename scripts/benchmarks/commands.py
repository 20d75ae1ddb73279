"""The other commands and the Python API, on the shape of a real model and with a real tokenizer."""

import os
import shutil
import sys
from functools import partial

from timing import HERE, PORT, UNTRAINED, make, medians, print_head, print_row, run, run_afresh

sys.path.append(str(HERE.parent.parent / "tests"))
LOAD = "import porting, sys; porting.load(sys.argv[1])"
STATE_DICT = "import porting, sys; [tensor.shape for tensor in porting.state_dict(sys.argv[1]).values()]"
PORT_CALL = "import porting, sys; porting.port(*sys.argv[1:], allow_untrained=True)"
FROM_PRETRAINED = """
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
[parameter.data.clone().shape for parameter in model.parameters()]  # its pages are only mapped
"""
UPLOAD = """
import sys, huggingface_hub
huggingface_hub.upload_folder(repo_id=huggingface_hub.create_repo(sys.argv[2]).repo_id, folder_path=sys.argv[1])
"""


def _to_a_new_hub(line, work):
    from loopback_hub import LoopbackHub

    with LoopbackHub() as hub:
        return run([*line, "tester/model"], os.environ | hub.env(work / "theirs", xet=False))


def measure(options):
    source, model, scratch = (options.work / part for part in ("input", "ours", "theirs"))
    make("real_shape", source, 0)
    shutil.rmtree(model, ignore_errors=True)
    run([*PORT, source, model, UNTRAINED])
    python = [sys.executable, "-c"]
    lines = {
        "`--help`": [*PORT, "--help"],
        "`inspect`": [*PORT, "inspect", source],
        "The default run": [*PORT, source, scratch, UNTRAINED],
        "`porting.port`": [*python, PORT_CALL, source, scratch],
        "`merge`": [*PORT, "merge", source, scratch],
        "`verify`": [*PORT, "verify", model, UNTRAINED],
        "`verify --source`": [*PORT, "verify", model, "--source", source, UNTRAINED],
        "`porting.state_dict`, every tensor": [*python, STATE_DICT, source],
        "`porting.load`": [*python, LOAD, source],
        "`from_pretrained` of the output, to compare": [*python, FROM_PRETRAINED, model],
    }
    sides = {title: partial(run_afresh, line, scratch, source) for title, line in lines.items()}
    sides["`push`"] = partial(_to_a_new_hub, [*PORT, "push", model], options.work)
    sides["`upload_folder`, to compare"] = partial(_to_a_new_hub, [*python, UPLOAD, model], options.work)
    print_head("Command", "Time and memory")
    for title, usage in medians(sides, options.rounds).items():
        print_row(title, usage)
