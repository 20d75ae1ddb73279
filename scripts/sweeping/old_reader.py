"""Load ported folders in transformers 4.57: python old_reader.py WORK CLASS..."""

import inspect
import json
import sys
from pathlib import Path

sys.modules["kernels"] = None  # the installed release needs a later huggingface_hub
import torch  # noqa: E402
import transformers  # noqa: E402
from outcomes import difference, first_line, loaded, logits_of  # noqa: E402

OTHER_CODE = {
    "ApertusForCausalLM": "its activation keeps its parameters in bfloat16",
    "AyaVisionForConditionalGeneration": "it does not apply logit_scale",
    "CpmAntForCausalLM": "its head has rows for the prompts too",
    "EvollaForProteinText2Text": "it keeps its RoPE frequencies under other names",
    "ModernBertDecoderForCausalLM": "it gives the local layers the global theta",
    "FSMTForConditionalGeneration": "it always ties the head",
    "ImageGPTForImageClassification": "it fails without a cache",
    "Pop2PianoForConditionalGeneration": "it cannot scale the input of a head that is not tied",
    "ViTMSNForImageClassification": "transformers 5 stores its layers without the prefix that 4 needs",
    "xLSTMForCausalLM": "it fails on a model this narrow",
    "NllbMoeForConditionalGeneration": "its sparse layers give other outputs",
}
"""Classes that 4.57 builds or runs otherwise, whatever the config says."""


def find_annotated_configs():
    """4.57 looks for a class's own annotations where Python kept them until 3.13, and so takes its parent's config."""
    register = transformers.PreTrainedModel.__init_subclass__.__func__

    def register_with_own_config(cls, **options):
        if "config_class" not in vars(cls) and (config := inspect.get_annotations(cls).get("config")):
            cls.config_class = config
        register(cls, **options)

    transformers.PreTrainedModel.__init_subclass__ = classmethod(register_with_own_config)


def outcome_of(folder):
    name = folder.name
    if not hasattr(transformers, name):
        return name, "absent", ""
    recorded = torch.load(folder / "recorded.pt")
    try:
        fault = difference(
            logits_of(loaded(getattr(transformers, name), folder / "float32"), recorded["batch"]), recorded["logits"]
        )
    except Exception as error:
        fault = first_line(error)
    if fault is None:
        return name, "right", ""
    return (name, "other code", OTHER_CODE[name]) if name in OTHER_CODE else (name, "wrong", fault)


assert transformers.__version__.startswith("4.57")
torch.set_num_threads(1)
find_annotated_configs()
print(json.dumps([outcome_of(Path(sys.argv[1], name)) for name in sys.argv[2:]]))
