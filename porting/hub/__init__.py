"""The Hugging Face Hub: downloads, the model card and the push."""
