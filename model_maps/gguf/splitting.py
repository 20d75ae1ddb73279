"""The ways to split text that `tokenizer.ggml.pre` names, as the original tokenizers have them."""

from model_maps.tokenizers import QWEN_PATTERN
from porting.rules import TextSplitting

GPT_2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA_3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
TEKKEN_PATTERN = (
    f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

GPT_2 = TextSplitting(("gpt-2",), (GPT_2_PATTERN,))
SINGLE_DIGITS = TextSplitting(("smollm", "starcoder", "refact"), (r"\p{N}", GPT_2_PATTERN))
LLAMA_3 = TextSplitting(("llama-bpe", "llama3", "llama-v3"), (LLAMA_3_PATTERN,), keeps_known_words=True, adds_bos=True)
SMAUG = TextSplitting(("smaug-bpe",), (LLAMA_3_PATTERN,))
TEKKEN = TextSplitting(("tekken",), (TEKKEN_PATTERN,), keeps_known_words=True, adds_bos=True)
QWEN_2 = TextSplitting(("qwen2", "deepseek-r1-qwen"), (QWEN_PATTERN,), composes=True)
