"""Tiny random Qwen2 models, and what they compute."""

import torch
import transformers

TOKENS = torch.arange(3, 15).view(2, 6)


def tiny_qwen(tied=False, seed=0):
    torch.manual_seed(seed)
    config = transformers.Qwen2Config(
        vocab_size=97,
        hidden_size=32,
        intermediate_size=50,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
    )
    return transformers.Qwen2ForCausalLM(config)


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits
