"""Hugging Face's safetensors folders, for reading."""

FOLDER = "huggingface"
"""Where a checkpoint keeps a model's config and tokenizer."""
