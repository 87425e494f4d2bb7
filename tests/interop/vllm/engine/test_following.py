"""Engines that follow published weights, and vLLM's own transports on ckpt's sources."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import time
import urllib.request

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.interop.vllm import update_async_llm, update_server, weight_source
from tests.interop.vllm.engine.oracle import PROMPTS, engine_for, engine_tokens, model_tokens, tiny_moe, tiny_qwen2
from tests.support.disk import counting_reads, data_files, extents, flip_bit
from tests.support.engines import sharded_by_layer
from tests.support.pages import Page
from tests.support.ranks import on_ranks, run_ranks
from tests.support.runs import folder_of
from tests.support.s3 import free_port

PAGE = "docs/vllm.md"
FOLLOWING = {"weight_transfer_config": {"backend": "ckpt"}}


def train(model):
    """A step that changes the answers, and few enough elements for patches."""
    rows = torch.tensor([PROMPTS[-1][:40]])
    before = model_tokens(model)
    model(rows, labels=rows).loss.backward()
    for parameter in model.parameters():
        parameter.grad *= torch.rand_like(parameter) < 0.05
    torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0).step()
    model.zero_grad()
    assert model_tokens(model) != before


def ask(url, route, body=None):
    request = urllib.request.Request(f"{url}/{route}", body and json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with urllib.request.urlopen(request, timeout=60) as reply:
        return json.loads(reply.read() or "{}")


def served_tokens(url):
    settings = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return [ask(url, "v1/completions", {"prompt": prompt} | settings)["choices"][0]["token_ids"] for prompt in PROMPTS]


@contextlib.contextmanager
def vllm_serve(model, folder):
    """The real command, in a child of this rank, which has imported vLLM already."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from vllm.entrypoints.cli.main import main

    from tests.support.vllm_cpu import ENVIRONMENT, SETTINGS

    words = Tokenizer(models.WordLevel({str(number): number for number in range(model.config.vocab_size)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.config.save_pretrained(folder)
    port, settings = free_port(), SETTINGS | FOLLOWING | {"enable_sleep_mode": True}
    flags = [f"--{name.replace('_', '-')}" + _flag_value(value) for name, value in settings.items()]
    if not (pid := os.fork()):
        try:
            os.environ.update(ENVIRONMENT, VLLM_SERVER_DEV_MODE="1")
            sys.argv = ["vllm", "serve", str(folder), "--host=127.0.0.1", f"--port={port}", *flags]
            main()
        finally:
            sys.excepthook(*sys.exc_info()) if sys.exception() else None
            os._exit(1)
    try:
        url = f"http://127.0.0.1:{port}"
        while True:
            assert os.waitpid(pid, os.WNOHANG) == (0, 0), "The server has not started."
            with contextlib.suppress(OSError):
                ask(url, "health")
                break
            time.sleep(0.2)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


def _flag_value(value):
    return "" if value is True else f"={json.dumps(value) if isinstance(value, dict) else value}"


@pytest.mark.parametrize("build", [tiny_qwen2, tiny_moe])
def test_a_server_generates_as_transformers_does_after_each_round_of_training(tmp_path, build):
    def job():
        dist.destroy_process_group()
        model, root = build(), tmp_path / "weights"
        with vllm_serve(model, tmp_path / "config") as url:
            publisher = ckpt.WeightPublisher(model, root, full_every=4)
            for version in (1, 2, 3):
                train(model)
                assert (
                    publisher.publish()
                    == Page(PAGE, endpoint=url).run("update_server", root=root)["version"]
                    == version
                )
                assert served_tokens(url) == model_tokens(model)
            assert ask(url, "weight_info") == {"weight_version": "3"}

            ckpt.WeightPublisher(tiny_qwen2(num_hidden_layers=1), tmp_path / "other").publish()
            with pytest.raises(ckpt.CheckpointError, match="do not fit the engine's model"):
                update_server(url, tmp_path / "other")
            assert served_tokens(url) == model_tokens(model)

            ask(url, "sleep", {"level": 1})
            with pytest.raises(ckpt.CheckpointError, match="asleep"):
                update_server(url, root)
            ask(url, "wake_up", {"tags": None})

            train(model)
            [file] = data_files(folder_of(root, publisher.publish()))
            flip_bit(file, extents(file)["patches@0"].start + 9)
            with pytest.raises(ckpt.CheckpointError, match=r"is damaged.*stays paused"):
                update_server(url, root)
            assert ask(url, "is_paused") == {"is_paused": True}
            ask(url, "start_weight_update", {"by": "a caller who then dies"})
            assert publisher.publish() == update_server(url, root, mode="keep")
            assert served_tokens(url) == model_tokens(model)

    run_ranks(1, job)


def test_an_async_llm_that_reloads_layer_by_layer_follows_too(tmp_path):
    run_ranks(1, follow_with_an_async_llm, tmp_path)


def follow_with_an_async_llm(tmp_path):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.config import WeightTransferConfig
    from vllm.v1.engine.async_llm import AsyncLLM

    from tests.support.vllm_cpu import ENVIRONMENT, SETTINGS

    async def tokens(prompt):
        greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
        results = [result async for result in llm.generate({"prompt_token_ids": prompt}, greedy, os.urandom(4).hex())]
        return list(results[-1].outputs[0].token_ids)

    async def follow():
        for version in (1, 2):
            train(model)
            assert publisher.publish() == await update_async_llm(llm, tmp_path / "weights") == version
            assert await asyncio.gather(*map(tokens, PROMPTS)) == model_tokens(model)

    dist.destroy_process_group()
    os.environ.update(ENVIRONMENT, VLLM_RELOAD_MODE="layerwise")
    (model := tiny_qwen2(tie_word_embeddings=True)).config.save_pretrained(tmp_path)
    following = {"weight_transfer_config": WeightTransferConfig(backend="ckpt"), "skip_tokenizer_init": True}
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(tmp_path), **SETTINGS | following))
    publisher = ckpt.WeightPublisher(model, tmp_path / "weights")
    asyncio.run(follow())


@on_ranks(2, fresh=True)
def test_tensor_parallel_workers_fetch_only_patches(tmp_path):
    parallel = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
    llm = engine_for(model := tiny_moe(), tmp_path / str(dist.get_rank()), **parallel, **FOLLOWING)
    publisher, fetched = ckpt.WeightPublisher(model, tmp_path / "weights"), []
    llm.init_weight_transfer_engine({"init_info": {"root": str(tmp_path / "weights")}})
    for _ in range(3):
        torch.manual_seed(len(fetched))
        train(model)
        version = publisher.publish()
        with counting_reads() as reads:
            llm.start_weight_update()
            llm.update_weights({"update_info": {"version": version}})
            llm.finish_weight_update()
        fetched.append(sum(reads))
        llm.reset_prefix_cache()
        assert engine_tokens(llm) == model_tokens(model)

    assert max(fetched[1:]) < fetched[0] / 10


@on_ranks(2, fresh=True)
def test_vllms_own_transport_sends_from_a_sharded_moe_model(tmp_path):
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory, clients, inproc_engine

    parallel = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
    llm = engine_for(
        tiny_moe(), tmp_path / str(dist.get_rank()), **parallel, weight_transfer_config={"backend": "inproc"}
    )
    source, info = (
        weight_source(sharded_by_layer(tiny_moe(1))),
        inproc_engine.InprocTrainerInitInfo(rank=dist.get_rank()),
    )

    WeightTransferTrainerFactory.trainer_init(
        info, client=clients.LLMWeightSyncClient(llm), source=source
    ).send_weights()

    assert engine_tokens(llm) == model_tokens(tiny_moe(1))
    half = Page(PAGE).run("weight_source", model=sharded_by_layer(tiny_moe(1)), torch=torch)["source"]
    declared = [(meta.name, meta.dtype, meta.shape) for meta in half.metadata]
    assert declared == [(name, tensor.dtype, tensor.shape) for name, tensor in half.iter_full()]
