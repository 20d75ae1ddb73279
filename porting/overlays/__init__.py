"""What is laid over a base checkpoint: a delta, a LoRA adapter, a vision tower. Each gives lazy tensors again."""
