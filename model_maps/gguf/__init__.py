"""Models under llama.cpp's names."""
