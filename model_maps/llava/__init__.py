"""LLaVA and its descendants."""
