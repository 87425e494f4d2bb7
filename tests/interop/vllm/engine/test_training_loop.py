"""Two ranks train a tiny Qwen2 and generate with one engine at TP=2, beside a plain twin that trains alike."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ckpt.interop.vllm import FSDPVLLMShardingManager
from tests.interop.vllm.engine.oracle import (
    PROMPTS,
    VOCABULARY,
    engine_for,
    engine_tokens,
    generate,
    model_tokens,
    tiny_qwen2,
)
from tests.support.ranks import run_ranks

EXAMPLE = Path(__file__).parents[4] / "examples" / "rl_loop.py"


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    sharded = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    return sharded, lambda rows: learn(sharded, sharded(rows).logits, rows)


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    for part in (*model.model.layers, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    return model, lambda rows: learn(model, model(rows).logits, rows)


def megatron(model):
    from ckpt.interop.megatron import load_state_dict_to_megatron_qwen2
    from tests.support.megatron_cpu import cuda_stand_ins
    from tests.support.megatron_models import _tracker_on_loan, gpt_chunks, use_layout

    use_layout(tp=2)
    [chunk] = chunks = gpt_chunks(model.config)
    load_state_dict_to_megatron_qwen2(model.state_dict(), chunks, model.config, torch.float32)

    def step(rows):
        length = rows.shape[1]
        future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        with cuda_stand_ins(), _tracker_on_loan():
            learn(chunk, chunk(rows, torch.arange(length).expand_as(rows), future), rows)

    return chunks, step


TRAINERS = {"fsdp1": fsdp1, "fsdp2": fsdp2, "megatron": megatron}


def learn(model, logits, rows):
    torch.nn.functional.cross_entropy(logits[:, :-1, :VOCABULARY].flatten(0, 1), rows[:, 1:].flatten()).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.zero_grad()


def three_rounds(llm, trainer, seed):
    twin = tiny_qwen2(seed)
    module, step = trainer(tiny_qwen2(seed))
    manager = FSDPVLLMShardingManager(module, llm, init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp")))
    own_prompts = PROMPTS[:2] if dist.get_rank() == 0 else PROMPTS[2:]
    data = torch.Generator().manual_seed(seed)
    for _ in range(3):
        rows = torch.randint(VOCABULARY, (2, 16), generator=data)
        step(rows)
        learn(twin, twin(rows).logits, rows)
        with manager:
            prompts = manager.preprocess_data({"prompts": own_prompts})["prompts"]
            tokens = manager.postprocess_data({"tokens": engine_tokens(llm, prompts)})["tokens"]
            [again] = generate(llm, PROMPTS[-1:])
        yield {
            "tokens": tokens,
            "expected": model_tokens(twin, own_prompts),
            "cached": again.num_cached_tokens,
            "from cache": [list(again.outputs[0].token_ids)],
            "expected from cache": model_tokens(twin, PROMPTS[-1:]),
            "asleep": llm.llm_engine.is_sleeping(),
        }


@pytest.fixture(scope="module", params=[False, True], ids=["awake", "sleeping"])
def sleeps(request):
    """Sleep empties the prefix cache by itself, so only an engine that stays awake shows that ckpt does."""
    return request.param


@pytest.fixture(scope="module")
def rounds(sleeps, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")

    def run():
        llm = engine_for(
            tiny_qwen2(),
            folder / str(dist.get_rank()),
            tensor_parallel_size=2,
            distributed_executor_backend="external_launcher",
            enable_sleep_mode=sleeps,
        )
        return {name: list(three_rounds(llm, TRAINERS[name], seed)) for seed, name in enumerate(TRAINERS)}

    return run_ranks(2, run)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_round_generates_from_the_weights_just_trained(rounds, trainer, sleeps):
    for rank in rounds:
        assert len({str(seen["expected"]) for seen in rank[trainer]}) == 3, "stale weights would go unnoticed"
        for seen in rank[trainer]:
            assert seen["tokens"] == seen["expected"]
            assert seen["cached"] > 0
            assert seen["from cache"] == seen["expected from cache"]
            assert seen["asleep"] == sleeps


def test_the_example_learns_from_what_it_generates(tmp_path):
    tiny_qwen2(tie_word_embeddings=True).save_pretrained(tmp_path)

    def run():
        from tests.support.vllm_cpu import engine

        command = [EXAMPLE.name, f"--model={tmp_path}", "--learning-rate=0.01", "--device=cpu"]
        with mock.patch("vllm.LLM", engine), mock.patch.object(sys, "argv", command):
            example = runpy.run_path(str(EXAMPLE))
            return example["train"](example["arguments"]())

    for rewards in run_ranks(2, run):
        assert rewards[-1] > rewards[0] + 0.2
