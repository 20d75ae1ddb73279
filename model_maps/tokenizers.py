"""What tokenizers have only in their code: a family's special tokens, and the habits of a class."""

from porting.rules import BareVocabulary, Completion, TokenizerClass, TokenizerFamily, VocabularyFile

LLAMA_3_NAMED = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}
QWEN_2 = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
QWEN_2_5_SPECIAL = (
    "<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>", "<|quad_start|>", "<|quad_end|>",
    "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>",
)  # fmt: skip
QWEN_2_5_ORDINARY = (
    "<tool_call>", "</tool_call>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>",
    "<|file_sep|>",
)  # fmt: skip
QWEN_3_ORDINARY = ("<tool_response>", "</tool_response>", "<think>", "</think>")


QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def is_first_qwen(bare: BareVocabulary) -> bool:
    is_qwens = bare.settings.get("tokenizer_class") == "QWenTokenizer" or bare.architecture.startswith("Qwen2")
    return is_qwens and bare.kind is VocabularyFile.TIKTOKEN


def first_qwen(bare: BareVocabulary) -> Completion | None:
    if not is_first_qwen(bare):
        return None
    return Completion(
        special=QWEN_2 + tuple(f"<|extra_{number}|>" for number in range(205)),
        settings={"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "add_bos_token": False},
        stops=("<|endoftext|>", "<|im_end|>"),
        pattern=QWEN_PATTERN,
        composes=True,
    )


def llama_3(bare: BareVocabulary) -> Completion | None:
    """Meta's code appends 256 tokens."""
    if bare.kind is not VocabularyFile.TIKTOKEN or bare.architecture.startswith("Llama4") or is_first_qwen(bare):
        return None
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    names = tuple(f"<|{LLAMA_3_NAMED.get(offset) or next(reserved)}|>" for offset in range(256))
    return Completion(
        special=names,
        settings={"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"},
        stops=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),
    )


def qwen(bare: BareVocabulary) -> Completion | None:
    """Qwen2.5 has Qwen2's shapes, and shows only in its tokenizer's name or its chat template."""
    named = str(bare.settings.get("tokenizer_class") or bare.architecture)
    if bare.kind is not VocabularyFile.MERGES or not named.startswith(("Qwen2", "Qwen3")):
        return None
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    said = str(bare.settings).lower()
    stops = ("<|endoftext|>", "<|im_end|>")
    if bare.architecture.startswith("Qwen3"):
        return Completion(QWEN_2 + QWEN_2_5_SPECIAL, QWEN_2_5_ORDINARY + QWEN_3_ORDINARY, settings, stops)
    if any(sign in said for sign in ("qwen2_5", "qwen2.5", "<tool_call>")):
        return Completion(QWEN_2 + QWEN_2_5_SPECIAL, QWEN_2_5_ORDINARY, settings, stops)
    return Completion(QWEN_2, (), settings, stops)


LLAMA_3 = TokenizerFamily("llama3", llama_3)
FIRST_QWEN = TokenizerFamily("qwen1", first_qwen)
QWEN = TokenizerFamily("qwen", qwen)
LLAMA_CLASS = TokenizerClass("LlamaTokenizer", r"(?i)llama.*", VocabularyFile.SENTENCEPIECE, rebuilds=True)
GPT_2_CLASS = TokenizerClass("GPT2Tokenizer", r"GPT2Tokenizer(Fast)?", VocabularyFile.MERGES)
