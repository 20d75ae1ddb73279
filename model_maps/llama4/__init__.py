"""Llama 4 as Meta releases it."""
