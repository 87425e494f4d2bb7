"""States that fit a Megatron model in name and shape, and would still make it another model."""

import pytest
import torch

import ckpt
from ckpt.interop.megatron import load_state_dict_to_megatron_qwen2, stream_weights
from tests.support.megatron_cpu import cuda_stand_ins
from tests.support.megatron_models import gpt_chunks, tiny_model, use_layout, verl_chunks
from tests.support.megatron_training import Layout, MegatronJob, build_chunks
from tests.support.ranks import on_ranks


def changed(config, **settings):
    return type(config).from_dict(config.to_dict() | settings)


@on_ranks(2)
def test_a_checkpoint_does_not_pass_for_another_model(path):
    layout = Layout().enter()
    ckpt.save({"model": build_chunks(layout, seed=1, tied=False)}, path)
    actor, critic = (build_chunks(layout, seed, tied=False) for seed in (2, 3))
    with pytest.raises(ckpt.CheckpointError, match=r"Missing from the checkpoint.*'critic\."):
        ckpt.load({"model": actor, "critic": critic}, path)

    critic[0].output_layer.weight = torch.nn.Parameter(torch.zeros(1, 16))
    with pytest.raises(ckpt.CheckpointError, match=r"Wrong shape.*output_layer"):
        ckpt.load({"model": critic}, path)

    with pytest.raises(ckpt.CheckpointError, match="rotary_interleaved=False"):
        ckpt.load({"model": build_chunks(layout, seed=2, tied=False, rotary_interleaved=True)}, path)


@on_ranks(2)
def test_hugging_face_weights_do_not_pass_for_another_model(path):
    reference = tiny_model("qwen2", num_hidden_layers=4)
    config, weights = reference.config, reference.state_dict()
    use_layout(pp=2, vpp=2)
    with cuda_stand_ins():
        chunks, verl = gpt_chunks(config), verl_chunks(config)
    with pytest.raises(ckpt.CheckpointError, match="not in floating point"):
        load_state_dict_to_megatron_qwen2(
            {k: v.to(torch.int8) for k, v in weights.items()}, chunks, config, torch.float32
        )
    with pytest.warns(ckpt.CheckpointWarning, match="rms_norm_eps=0.5"):
        load_state_dict_to_megatron_qwen2(weights, chunks, changed(config, rms_norm_eps=0.5), torch.float32)
    with pytest.raises(ckpt.CheckpointError, match="Pass all of each rank's chunks"):
        dict(stream_weights(chunks[0], config=config))
    with pytest.raises(ckpt.CheckpointError, match="no sharded_state_dict"):
        ckpt.save({"model": verl}, path)

    ckpt.save({"model": chunks}, path)
    doubled = {name: 2 * getattr(config, name) for name in ("num_attention_heads", "num_key_value_heads")}
    with pytest.raises(ckpt.CheckpointError, match="num_attention_heads"):
        dict(stream_weights(path, config=changed(config, **doubled)))


@on_ranks(2)
def test_a_save_between_a_backward_pass_and_its_step_does_not_change_the_training(path):
    layout = Layout().enter()
    plain, saving = (MegatronJob(layout, seed=1, num_layers=2, overlap=True) for _ in range(2))
    step = saving.optimizer.step
    saving.optimizer.step = lambda: (ckpt.save(saving.state, path), step())[1]
    assert saving.train(0, 1, 2) == plain.train(0, 1, 2)
