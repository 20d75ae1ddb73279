"""Streams tensors into files, block by block, in a staging folder. It knows nothing of models."""
