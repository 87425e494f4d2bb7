"""Streaming datasets of Hugging Face's `datasets`."""
