"""The checks: loading, logits parity and its diagnosis, text and tokenizer."""
