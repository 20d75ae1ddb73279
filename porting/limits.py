"""What a file may ask of us. Each limit lies well above any real model."""

HEADER_BYTES = 100_000_000
"""A safetensors header, a torch file's pickle, or a JSON file."""
DCP_METADATA_BYTES = 1_000_000_000
"""A distributed checkpoint lists every chunk of every rank, optimizer state included."""
YAML_BYTES = 1_000_000
PICKLE_BYTES = 600_000_000
"""The memory that one pickle may build, by an estimate that errs upwards. It allows for 150,000 tensors."""
DCP_METADATA_GROWTH = 100
"""A distributed checkpoint's metadata may build this many bytes for each of its own, if that is more."""
PICKLE_STACK = 200_000
NESTED_TUPLES = 10_000
NESTING = 32
TENSORS = 1_000_000
AXES = 8
RANKS = 100_000
LAYERS = 10_000
