from porting.reference import activation, attention, layer_norm
from porting.rules import Dialect, Drop, Read, Rule, Transposed

BLOCK = "transformer.h.{n}."


def forward(model, batch, params):
    def norm(module, x, name):
        return layer_norm(x, module.tensor(name), module.bias(name), 1e-5)

    body = model.at("transformer")
    x = body.lookup(batch["input_ids"], "wte") + body.lookup(batch["position_ids"], "wpe")
    for block in body.layers("h"):
        fused = block.linear(norm(block, x, "ln_1"), "attn.c_attn")
        q, k, v = (part.unflatten(-1, (params.setting("n_head"), -1)) for part in fused.chunk(3, -1))
        x = x + block.note("attention", block.linear(attention(q, k, v), "attn.c_proj"))
        hidden = block.linear(norm(block, x, "ln_2"), "mlp.c_fc")
        hidden = activation(params.setting("activation_function", absent="gelu"), hidden)
        x = x + block.note("mlp", block.linear(hidden, "mlp.c_proj"))
    return model.linear(norm(body, x, "ln_f"), "lm_head")


NANOGPT = Dialect(
    "nanogpt",
    Drop(BLOCK + "attn.bias", "the causal mask"),
    Rule(BLOCK + "attn.{linear}", BLOCK + "attn.{linear}", layout=Transposed()),
    Rule(BLOCK + "mlp.{linear}", BLOCK + "mlp.{linear}", layout=Transposed()),
    Rule("transformer.{rest}", "transformer.{rest}"),
    Rule("lm_head", "lm_head"),
    architecture="GPT2LMHeadModel",
    reference=forward,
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
