"""The other classes of a model's type, which tell what a tensor is that has no place in its own class."""

from collections.abc import Collection, Iterator, Mapping

from porting.errors import BadInput
from porting.modeling import classes
from porting.modeling.meta_model import MetaModel
from porting.tensors import Shape

OF_PRETRAINING = ("AutoModel", "AutoModelForPreTraining")
HEAD_WORDS = ("classifier", "score", "qa_outputs")


def relatives(model: MetaModel, auto_classes: Collection[str] | None = None) -> Iterator[MetaModel]:
    """Those that can be built from its config."""
    config = model.module.config
    for name, auto_class in classes.offered_for(config.model_type).items():
        architecture = classes.built_in(name)
        if architecture and name != model.name and (auto_classes is None or auto_class in auto_classes):
            try:
                yield MetaModel.build(architecture.model_class, config)
            except BadInput:
                continue


def left_from_pretraining(model: MetaModel, names: Collection[str]) -> dict[str, str]:
    """Releases keep a pooler or a pretraining head that their own class builds without. Gives the reasons."""
    reasons: dict[str, str] = {}
    for relative in relatives(model, OF_PRETRAINING) if names else ():
        if relative.module.can_generate():  # a language model's head is no leftover, but a sign of the wrong class
            continue
        for name in filter(relative.has_place_for, names):
            reasons.setdefault(name, f"a part of {relative.name} that {model.name} does not run")
    return reasons


def label_count(model: MetaModel, shapes: Mapping[str, Shape]) -> int | None:
    """The number of labels that a head of these shapes has, if the model's config has another."""
    labels = getattr(model.module.config, "num_labels", None)
    for name, shape in shapes.items():
        expected = model.memory.get(model.memory_name(name)[0])
        is_head = any(word in name for word in HEAD_WORDS)
        if is_head and expected is not None and expected.shape[:1] == (labels,) != shape[:1]:
            return shape[0]
    return None
