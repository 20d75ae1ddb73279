"""What the targets share."""

from porting.rules import Order, Twins, Unsupported

LLAMA_LIKE = ("LlamaForCausalLM", "MistralForCausalLM")
MISTRAL_IS_LLAMA = Twins(LLAMA_LIKE)


def counts(order: Order, *more: str) -> dict[str, int]:
    """That tensor ranks share out: the heads, the MLP's width, and `more`, as far as the model has them."""
    keys = ("num_attention_heads", "num_key_value_heads", "intermediate_size", *more)
    return {key: order[key] for key in keys if order.config.get(key)}


def require_plain_layers(order: Order, *lacking: str) -> None:
    """For a framework with no setting for a head's size, for biases in the MLP, or for those in `lacking`."""
    if order["head_dim"] * order["num_attention_heads"] != order["hidden_size"]:
        lacking += ("head_dim",)
    for key in ("mlp_bias", *lacking):
        if order.config.get(key):
            raise Unsupported(key, order[key], f"--to {order.format} cannot express (--to megatron is the nearest)")


def token_ids(order: Order) -> dict[str, object]:
    keys = (f"{role}_token_id" for role in ("bos", "eos", "pad"))
    return {key: order[key] for key in keys if order.config.get(key) is not None}


def rope_kind(order: Order) -> str | None:
    return (order["rope_scaling"] or {}).get("rope_type")


def has_other_factor_than_llama_3_1(order: Order) -> bool:
    """Meta's and Megatron's code both fix that release's factor."""
    return rope_kind(order) == "llama3" and order["rope_scaling"]["factor"] != 8
