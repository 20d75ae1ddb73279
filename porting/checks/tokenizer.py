"""The tokenizer as a user will load it, against the source's."""

from pathlib import Path
from typing import Any

from porting.errors import cause_of
from porting.findings import Check
from porting.modeling.tokenizers import load_folder
from porting.plan.token_ids import as_list
from porting.storage import LocalFolder
from porting.tokenizer import OutputTokenizer, probes


def check_tokenizer(
    folder: Path, source: OutputTokenizer | None, model: Any, stops_are_given: bool
) -> tuple[Check, Any]:
    if source is None:
        return Check("tokenizer", "skipped", "none was found, so the folder has none; give one with --tokenizer"), None
    try:
        loaded = load_folder(folder)
    except Exception as error:
        return Check("tokenizer", "failed", f"AutoTokenizer cannot load it: {cause_of(error)}"), None
    texts = probes(loaded.eos_token or loaded.sep_token)
    faults = [
        f"{type(loaded).__name__} encodes {text[:24]!r} otherwise than {source.source_encoder} does"
        for text in texts
        if loaded(text).input_ids != source.encode_as_source(text)
    ][:1]
    config = model.config.get_text_config()
    size, rows = max(source.vocabulary.values()) + 1, getattr(config, "vocab_size", None)
    if rows and max(size, len(loaded)) > rows:
        faults.append(f"it has {max(size, len(loaded))} tokens, and the embedding has {rows} rows")
    if "generation_config.json" in LocalFolder(folder) and not (stops_are_given or model.config.is_encoder_decoder):
        stops = as_list(LocalFolder(folder).settings("generation_config.json").get("eos_token_id"))
        if missed := {*source.stops, *as_list(getattr(config, "eos_token_id", None))} - set(stops):
            faults.append(f"generation_config.json does not stop at the tokens {sorted(missed)}")
    if faults:
        return Check("tokenizer", "failed", "; ".join(faults) + ". Give the model's own with --tokenizer."), loaded
    return Check("tokenizer", "passed", f"same ids as {source.source_encoder} on {len(texts)} probes"), loaded
