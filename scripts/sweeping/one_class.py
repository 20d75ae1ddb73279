"""Port one class, and judge the result against the live model."""

import shutil
import signal
import warnings

import torch
import transformers
from outcomes import difference, first_line, loaded, logits_of
from tiny_models import tiny_model, ways_for
from transformers.models.auto import modeling_auto

import porting
import porting.jobs.port  # before the workers fork
from porting.checks import media
from porting.modeling.streamed import inputs_of

TASKS = (
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "SPEECH_SEQ_2_SEQ",
    "CTC",
    "IMAGE_CLASSIFICATION",
)
MOST_SECONDS = 30


def class_names():
    named = [names for task in TASKS for names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values()]
    return sorted({name for names in named for name in ([names] if isinstance(names, str) else names)})


def _batches(model):
    takes = inputs_of(model)
    ids = torch.arange(5, 21)[None]
    decoder = {"decoder_input_ids": ids} if "decoder_input_ids" in takes else {}
    text = {"input_ids": ids} if "input_ids" in takes else {}
    if text:
        yield text | decoder
    for medium in (*media.images(model.config, takes), *media.sounds(model.config, takes)):
        yield text | medium | decoder
        yield medium | decoder


def _live(name):
    """A tiny model that runs in plain transformers, and a batch that it takes."""
    errors = []
    for changes in ways_for(getattr(transformers, name)):
        try:
            model = tiny_model(getattr(transformers, name), changes)
        except Exception as error:
            errors.append(error)
            continue
        for batch in _batches(model):
            try:
                if not logits_of(model, batch).isnan().any():
                    return model, batch
            except Exception as error:
                errors.append(error)
    raise errors[-1] if errors else ValueError("it takes no text, image or sound")


def _round_like(model, written):
    """Some classes keep a few tensors in float32."""
    for tensor, other in zip(model.state_dict().values(), written.state_dict().values(), strict=True):
        if tensor.is_floating_point() and not torch.equal(tensor, other):
            tensor.copy_(tensor.bfloat16())


def _judged(model, batch, folder):
    model.config.save_pretrained(folder / "source")
    torch.save(model.state_dict(), folder / "source/last.pt")
    torch.save({"batch": batch, "logits": logits_of(model, batch)}, folder / "recorded.pt")
    for dtype in ("float32", "bfloat16"):
        try:
            report = porting.port(folder / "source", folder / dtype, dtype=dtype, workers=1)
        except porting.CheckFailed as error:
            return "false alarm", f"{dtype}: {first_line(error)}"
        except porting.BadInput as error:
            return "refused", f"{dtype}: {first_line(error)}"
        written = loaded(type(model), folder / dtype)
        if dtype == "bfloat16":
            _round_like(model, written)
        if fault := difference(logits_of(written, batch), logits_of(model, batch)):
            return "wrong", f"{dtype}: {fault}"
        if not report.logits_were_compared:
            return "unchecked", report.check("logits").detail
    return "right", ""


def _give_up(*_):
    raise TimeoutError(f"it takes over {MOST_SECONDS} s")


def outcome_of(work, name):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(MOST_SECONDS)
    try:
        model, batch = _live(name)
    except Exception as error:
        return name, "not tiny", first_line(error)[:120]
    finally:
        signal.alarm(0)
    shutil.rmtree(work / name, ignore_errors=True)
    try:
        return name, *_judged(model, batch, work / name)
    except Exception as error:
        return name, "crash", first_line(error)
    finally:
        for part in ("source", "bfloat16"):
            shutil.rmtree(work / name / part, ignore_errors=True)
