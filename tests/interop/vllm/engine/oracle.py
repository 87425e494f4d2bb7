"""Tiny models, and whether an engine generates what transformers does from the same weights."""

import torch

VOCABULARY = 97
PROMPTS = [[5, 96, 0, 48], [7], [(7 * index + index // 13) % VOCABULARY for index in range(300)]]
"""The last is longer than two blocks of the prefix cache."""


def tiny_qwen2(seed=0, **settings):
    """No two weights are alike: norms of one and biases of zero would hide a mix-up."""
    import transformers

    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
    }
    config = transformers.Qwen2Config(architectures=["Qwen2ForCausalLM"], **sizes | settings)
    return _randomised(transformers.Qwen2ForCausalLM(config), seed)


def tiny_moe(seed=0):
    import transformers

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 512}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "intermediate_size": 64}
    config = transformers.Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"], **sizes, **heads, **experts)
    return _randomised(transformers.Qwen3MoeForCausalLM(config), seed)


def _randomised(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=1.0 if "norm" in name else 0.0, std=0.15, generator=generator)
    return model


def engine_for(model, folder, **options):
    """An engine that has seen only the model's config."""
    from tests.support.vllm_cpu import engine

    model.config.save_pretrained(folder)
    return engine(folder, skip_tokenizer_init=True, **options)


def generate(llm, prompts=PROMPTS, length=8):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, detokenize=False)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)


def engine_tokens(llm, prompts=PROMPTS, length=8):
    return [list(result.outputs[0].token_ids) for result in generate(llm, prompts, length)]


@torch.no_grad()
def model_tokens(model, prompts=PROMPTS, length=8):
    """A loop rather than `generate`, which would apply the model's own sampling settings and stop at its end token."""
    answers = []
    for prompt in prompts:
        answer, cache = [], None
        for _ in range(length):
            output = model(torch.tensor([answer[-1:] or prompt]), past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            answer.append(output.logits[0, -1].argmax().item())
        answers.append(answer)
    return answers
