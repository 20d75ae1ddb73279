"""The 2,048 special tokens that Meta's code appends to Llama 4's vocabulary."""

from porting.rules import BareVocabulary, Completion, TokenizerFamily, VocabularyFile

UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K_PATTERN = (
    f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def reserved(group: str, first: int, stop: int) -> list[str]:
    return [f"{group}reserved_special_token_{number}" for number in range(first, stop)]


NAMES = [
    *("begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix"),
    *("header_start", "header_end", "eom", "eot", "step", *reserved("text_post_train_", 0, 6)),
    *("python_start", "python_end", "finetune_right_pad", *reserved("text_post_train_", 8, 69)),
    *("image_start", "image_end", *reserved("vision_", 0, 2), "tile_x_separator", "tile_y_separator"),
    *(*reserved("vision_", 2, 6), "image", *reserved("vision_", 6, 7), "patch", *reserved("vision_", 7, 1048)),
    *(*reserved("reasoning_", 0, 8), "reasoning_thinking_start", "reasoning_thinking_end"),
]
SPECIAL = tuple(f"<|{name}|>" for name in NAMES + reserved("", 0, 2048 - len(NAMES)))


def llama_4(bare: BareVocabulary) -> Completion | None:
    if bare.kind is not VocabularyFile.TIKTOKEN or not bare.architecture.startswith("Llama4"):
        return None
    return Completion(
        special=SPECIAL,
        settings={
            "bos_token": "<|begin_of_text|>",
            "eos_token": "<|end_of_text|>",
            "pad_token": "<|finetune_right_pad|>",
        },
        stops=("<|end_of_text|>", "<|eom|>", "<|eot|>"),
        pattern=O200K_PATTERN,
    )


LLAMA_4 = TokenizerFamily("llama4", llama_4)
