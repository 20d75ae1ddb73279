"""The tokenizer as a user will load it, against the source's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from porting.errors import cause_of, shortened
from porting.findings import Check
from porting.modeling.tokenizers import load_folder
from porting.plan.token_ids import as_list
from porting.storage import LocalFolder
from porting.tokenizer import OutputTokenizer, probes


def _faults(folder: Path, loaded: Any, source: OutputTokenizer, model: Any, stops_are_given: bool) -> Iterator[str]:
    for text in probes(loaded.eos_token or loaded.sep_token):
        if loaded(text).input_ids != source.encode_as_source(text):
            yield f"{type(loaded).__name__} encodes {shortened(text, 24)!r} otherwise than {source.source_encoder} does"
            break
    config = model.config.get_text_config()
    tokens = max(max(source.vocabulary.values()) + 1, len(loaded))
    rows = getattr(config, "vocab_size", None)
    if rows and tokens > rows:
        yield f"it has {tokens} tokens, and the embedding has {rows} rows"
    if "generation_config.json" in LocalFolder(folder) and not (stops_are_given or model.config.is_encoder_decoder):
        stops = as_list(LocalFolder(folder).settings("generation_config.json").get("eos_token_id"))
        ends = {*source.stops, *as_list(getattr(config, "eos_token_id", None))}
        if missed := ends - set(stops):
            yield f"generation_config.json does not stop at the tokens {sorted(missed)}"


def check_tokenizer(folder: Path, source: OutputTokenizer | None, model: Any, stops_are_given: bool) -> Check:
    if source is None:
        return Check("tokenizer", "skipped", "none was found, so the folder has none; give one with --tokenizer")
    try:
        loaded = load_folder(folder)
    except Exception as error:  # the tokenizers library raises nothing more specific
        return Check("tokenizer", "failed", f"AutoTokenizer cannot load it: {cause_of(error)}")
    if faults := list(_faults(folder, loaded, source, model, stops_are_given)):
        return Check("tokenizer", "failed", "; ".join(faults) + ". Give the model's own with --tokenizer.")
    count = len(probes(loaded.eos_token or loaded.sep_token))
    return Check("tokenizer", "passed", f"same ids as {source.source_encoder} on {count} texts")
