"""Llama, Mistral, Mixtral and Qwen, with one module for each framework that stores them."""
