from porting.rules import Dialect, Drop, Read, Rule, Transposed

BLOCK = "transformer.h.{n}."

NANOGPT = Dialect(
    "nanogpt",
    Drop(BLOCK + "attn.bias", "the causal mask"),
    Rule(BLOCK + "attn.{linear}", BLOCK + "attn.{linear}", layout=Transposed()),
    Rule(BLOCK + "mlp.{linear}", BLOCK + "mlp.{linear}", layout=Transposed()),
    Rule("transformer.{rest}", "transformer.{rest}"),
    Rule("lm_head", "lm_head"),
    architecture="GPT2LMHeadModel",
    config={
        "n_layer": Read(),
        "n_head": Read(),
        "n_embd": Read(),
        "n_positions": Read("block_size"),
        "vocab_size": Read(),
        "activation_function": "gelu",
        "layer_norm_epsilon": 1e-5,
    },
    supported={"bias": (True,)},
)
