"""Models under Megatron's names. `layers`, `args` and `forward` have what they share."""
