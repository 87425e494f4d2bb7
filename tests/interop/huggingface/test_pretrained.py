"""What `from_pretrained` loads, `ckpt.load` loads with the same result."""

import copy
import json

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import ckpt
from tests.support.disk import counting_reads
from tests.support.language_models import tiny_qwen
from tests.support.pretrained import (
    assert_equal,
    config_of,
    empty_like,
    export,
    files_of,
    logits,
    sharded,
    tensors_of,
)
from tests.support.ranks import gather, on_ranks
from tests.support.states import distributed, mesh_of
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("error::ckpt.CheckpointWarning")


def rewrite(folder, change, config={}):  # noqa: B006
    file = folder / "model.safetensors"
    tensors = change(safetensors.torch.load(file.read_bytes()))
    safetensors.torch.save_file({name: t.contiguous() for name, t in tensors.items()}, file, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config_of(folder) | config))


def assert_loads_alike(model, folder, **options):
    ckpt.load({"model": (ours := empty_like(model))}, folder)
    assert_equal(tensors_of(ours), tensors_of(type(model).from_pretrained(folder, dtype=torch.float32, **options)))


@pytest.mark.parametrize(
    ("name", "model_class"),
    [("openai-community/gpt2", "GPT2LMHeadModel"), ("google-t5/t5-small", "T5ForConditionalGeneration")],
)
def test_a_real_model_loads_by_its_id_and_is_exported_as_transformers_saves_it(name, model_class, tmp_path):
    expected = getattr(transformers, model_class).from_pretrained(name)
    ckpt.load(model := empty_like(expected), name)
    assert torch.equal(logits(model), logits(expected))
    ckpt.save(model, tmp_path / "step")
    export(tmp_path / "step", tmp_path / "ours", "--hf-config", name)
    expected.save_pretrained(tmp_path / "theirs")
    assert_equal(files_of(tmp_path / "ours"), files_of(tmp_path / "theirs"))
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(place) for place in (tmp_path / "ours", name))
    assert ours("Héllo") == theirs("Héllo")


def test_a_name_that_is_neither_a_path_nor_on_the_hub_is_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ckpt.CheckpointError, match=r"no checkpoint at runs/latest.*Hub"):
        ckpt.load(tiny_qwen(), "runs/latest")
    (tmp_path / "runs").mkdir()
    with pytest.raises(ckpt.CheckpointError, match="no checkpoint") as caught:
        ckpt.load(tiny_qwen(), "runs/latest")
    assert "Hub" not in str(caught.value)


def test_a_base_model_and_one_with_a_head_load_each_others_folders(tmp_path):
    (whole := tiny_qwen(tied=True)).save_pretrained(tmp_path / "whole")
    whole.model.save_pretrained(tmp_path / "base")
    assert_loads_alike(whole, tmp_path / "base")
    assert_loads_alike(whole.model, tmp_path / "whole")


def test_the_head_of_another_task_is_left_out_with_a_warning(path):
    (whole := tiny_qwen()).save_pretrained(path)
    with pytest.warns(ckpt.CheckpointWarning, match="lm_head.weight"):
        assert_loads_alike(whole.model, path)


@pytest.mark.transformers_5
@on_ranks(2)
def test_a_new_head_is_named_and_the_advice_works(path):
    (saved := tiny_qwen()).save_pretrained(path, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    model = empty_like(classifier(saved), sharded)
    with pytest.raises(ckpt.CheckpointError, match=r"(?s)score.weight.*strict=False"):
        ckpt.load(model, path)
    model.initialize_weights()
    with pytest.warns(ckpt.CheckpointWarning):
        assert ckpt.load(model, path, strict=False).missing == ("model.score.weight",)
    assert_equal(tensors_of(model.model), tensors_of(saved.model))
    assert 0 < tensors_of(model)["score.weight"].std() < 0.1


def classifier(model):
    return transformers.Qwen2ForSequenceClassification(copy.deepcopy(model.config))


@pytest.mark.parametrize("name", ["model.layers.3.mlp.up_proj.weight", "adapter.weight"])
def test_a_tensor_that_transformers_would_only_warn_of_is_refused(path, name):
    (model := tiny_qwen()).save_pretrained(path)
    rewrite(path, lambda tensors: tensors | {name: torch.ones(1)})
    with pytest.raises(ckpt.CheckpointError, match=f"Unexpected.*{name}"):
        ckpt.load(model, path)


def test_legacy_names_and_buffers_of_old_releases(path):
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=1))
    model.save_pretrained(path)

    def as_of_old(tensors):
        names = {n: n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for n in tensors}
        old = {f"bert.{names[name]}": torch.rand_like(tensor) for name, tensor in tensors.items()}
        return old | {"bert.embeddings.position_ids": torch.arange(512)[None]}

    rewrite(path, as_of_old)
    assert_loads_alike(model, path)

    ckpt.save(loaded := transformers.BertModel.from_pretrained(path), path / "step")
    loaded.save_pretrained(path / "theirs")
    export(path / "step", path / "ours")
    assert_equal(files_of(path / "ours"), files_of(path / "theirs"))


def test_weight_norm_loads_from_its_old_names_and_is_exported(path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, conv_dim=[4] * 7))
    model.save_pretrained(path)
    ckpt.save(model, path / "step")
    export(path / "step", path / "ours")
    assert_equal(files_of(path / "ours"), files_of(path))
    old = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    rewrite(path, lambda tensors: {n.replace(n[-33:], old.get(n[-33:], n[-33:])): t for n, t in tensors.items()})
    assert any(name.endswith("weight_g") for name in files_of(path))
    assert_loads_alike(model, path)


def test_a_pooler_that_the_folder_lacks_is_initialized_with_a_warning(path):
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    transformers.BertForMaskedLM(config := transformers.BertConfig(**sizes)).save_pretrained(path)
    with pytest.warns(ckpt.CheckpointWarning) as caught:
        ckpt.load(model := empty_like(transformers.BertModel(config)), path)
    assert any("lacks 'pooler" in str(warning.message) for warning in caught)
    assert 0 < model.pooler.dense.weight.std() < 2 * config.initializer_range


def test_weights_that_no_file_holds_get_their_initial_values(path):
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 32, "pad_token_id": 0}
    config = transformers.MarianConfig(**sizes, encoder_attention_heads=2, decoder_attention_heads=2)
    (model := transformers.MarianMTModel(config)).save_pretrained(path)
    assert not any("embed_positions" in name for name in files_of(path))
    assert_loads_alike(model, path)
    ckpt.save(model, path / "step")
    export(path / "step", path / "ours")
    assert_equal(files_of(path / "ours"), files_of(path))


def test_a_file_from_before_torch_counted_batches_loads(path):
    state = (saved := nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))).state_dict()
    torch.save({name: t for name, t in state.items() if "num_batches" not in name}, file := path.with_suffix(".pt"))
    ckpt.load(model := nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), file)
    assert_equal(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("shards", [1, 3])
def test_experts_load_from_pickled_weights(path, shards):
    (model := tiny_model("mixtral")).save_pretrained(path)
    tensors, files = safetensors.torch.load((path / "model.safetensors").read_bytes()), {}
    (path / "model.safetensors").unlink()
    for number in range(shards):
        part = dict(list(tensors.items())[number::shards])
        name = f"pytorch_model-{number + 1:05d}-of-00003.bin" if shards > 1 else "pytorch_model.bin"
        torch.save(part, path / name)
        files |= dict.fromkeys(part, name)
    if shards > 1:
        (path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert_loads_alike(model, path)


@pytest.mark.transformers_5
def test_a_missing_expert_is_refused(path):
    (model := tiny_model("mixtral")).save_pretrained(path)
    rewrite(path, lambda tensors: {n: t for n, t in tensors.items() if "layers.0.block_sparse_moe.experts.1." not in n})
    with pytest.raises(ckpt.CheckpointError, match=r"Wrong shape.*layers\.0\.mlp\.experts"):
        ckpt.load(model, path)


@pytest.mark.transformers_5
def test_a_converted_folder_still_loads_as_one(cli, tmp_path, path):
    (saved := tiny_model("qwen3_vl_moe")).save_pretrained(path)
    assert cli("convert", path, tmp_path / "converted").code == 0
    ckpt.load(model := empty_like(saved), tmp_path / "converted")
    assert_equal(tensors_of(model), tensors_of(saved))


def test_a_model_inside_another_is_found_with_rename(path):
    (saved := tiny_model("mixtral")).save_pretrained(path)
    model = nn.ModuleDict({"policy": empty_like(saved)})
    ckpt.load({"actor": model}, path, rename={"model.": "actor.policy."})
    assert_equal(tensors_of(model.policy), tensors_of(saved))


@pytest.mark.transformers_5
@pytest.mark.parametrize("name", ["mixtral", "qwen3_vl_moe"])
@on_ranks(2)
def test_each_byte_is_read_once_in_any_layout(name, tmp_path):
    saved = tiny_model(name)
    saved.save_pretrained(tmp_path, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    size, mesh = (tmp_path / "model.safetensors").stat().st_size, mesh_of()
    header = size - sum(tensor.nbytes for tensor in files_of(tmp_path).values())
    for placement in (Replicate(), Shard(1), Shard(2)):
        model = empty_like(saved)
        for experts in (module for module in model.modules() if type(module).__name__.endswith("Experts")):
            for own, tensor in list(experts.named_parameters()):
                setattr(experts, own, nn.Parameter(distributed(tensor.detach(), mesh, placement)))
        with counting_reads() as sizes:
            ckpt.load(model, tmp_path)
        assert_equal(tensors_of(model), tensors_of(saved))
        assert sum(gather(sum(sizes))) == size + header


@on_ranks(2)
def test_pipeline_stages_take_their_own_layers(tmp_path):
    saved = tiny_model("qwen3_moe")
    saved.save_pretrained(tmp_path, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    stage = empty_like(saved)
    for number in range(dist.get_rank(), len(stage.model.layers), 2):
        stage.model.layers[number] = nn.Identity()
    ckpt.load({"model": [stage]}, tmp_path)
    assert_equal(ours := tensors_of(stage), {name: tensors_of(saved)[name] for name in ours})


def test_a_resume_after_to_empty_rebuilds_the_rotary_buffers(path):
    ckpt.save(saved := tiny_qwen(), path)
    ckpt.load(model := empty_like(saved), path)
    assert torch.equal(logits(model), logits(saved))

    saved.model.rotary_emb.inv_freq *= 2
    ckpt.save(saved, path)
    with pytest.warns(ckpt.CheckpointWarning, match="inv_freq"):
        ckpt.load(empty_like(saved), path)


class Scaled(transformers.Qwen2ForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("scales", torch.arange(4.0), persistent=False)


def test_the_buffers_of_a_class_of_ones_own_are_rebuilt(path):
    (saved := Scaled(tiny_qwen().config)).save_pretrained(path)
    before = torch.get_rng_state()
    ckpt.load(model := empty_like(saved), path)
    assert_equal(tensors_of(model), tensors_of(saved))
    assert torch.equal(torch.get_rng_state(), before)


def quantize(folder, block):
    """As DeepSeek's folders are, whose last block may be short. Returns the values that the codes stand for."""
    values = {}

    def change(tensors):
        for name in [name for name, tensor in tensors.items() if "proj" in name and tensor.ndim == 2]:
            scales = torch.rand([-(-size // block) for size in tensors[name].shape]) + 0.5
            codes = torch.randn_like(tensors[name]).to(torch.float8_e4m3fn)
            spread = torch.kron(scales, torch.ones(block, block))[: codes.shape[0], : codes.shape[1]]
            values[name] = codes.float() * spread
            tensors |= {name: codes, f"{name}_scale_inv": scales}
        return tensors

    rewrite(folder, change, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [block, block]}})
    return values


@pytest.mark.transformers_5
@on_ranks(3)
def test_block_scaled_fp8_is_dequantized_as_transformers_does_it(tmp_path):
    saved = tiny_model("qwen3_moe")
    if dist.get_rank() == 0:
        saved.save_pretrained(tmp_path)
        quantize(tmp_path, 4)
    dist.barrier()
    ckpt.load(model := empty_like(saved, sharded), tmp_path)
    assert_equal(tensors_of(model), tensors_of(type(saved).from_pretrained(tmp_path, dtype=torch.float32)))


def test_fp8_with_a_short_last_block_is_dequantized_or_refused(path):
    (model := tiny_qwen()).save_pretrained(path)
    values = quantize(path, 24)
    ckpt.load(model, path)
    assert_equal({name: model.state_dict()[name] for name in values}, values)
    (path / "config.json").unlink()
    with pytest.raises(ckpt.CheckpointError, match="weight_block_size"):
        ckpt.load(model, path)


@pytest.mark.parametrize("options", [{"strict": False}, {"select": "model.*.weight"}])
def test_fp8_codes_are_never_cast(path, options):
    (model := tiny_qwen()).save_pretrained(path)
    quantize(path, 8)
    with pytest.raises(ckpt.CheckpointError, match="scales"):
        ckpt.load({"model": dict(model.state_dict())}, path, **options)


def test_an_export_of_fp8_keeps_its_codes_and_scales(path):
    tiny_qwen().save_pretrained(path)
    quantize(path, 8)
    export(path, path / "out", "--dtype", "bfloat16")
    ours, theirs = files_of(path / "out"), files_of(path)
    assert_equal(*({n: t for n, t in own.items() if "proj.weight" in n} for own in (ours, theirs)))


def test_mxfp4_is_dequantized_as_transformers_does_it(path):
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    config = transformers.GptOssConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=4)
    (model := transformers.GptOssForCausalLM(config).bfloat16()).save_pretrained(path)

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
            experts, rows, columns = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, columns, rows // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 130, (experts, columns, rows // 32), dtype=torch.uint8)
        return tensors

    rewrite(path, change, {"quantization_config": {"quant_method": "mxfp4"}})
    ckpt.load(model, path)
    expected = type(model).from_pretrained(path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert_equal(model.state_dict(), {name: t.bfloat16() for name, t in expected.state_dict().items()})


def test_a_wrapper_that_holds_the_model_under_that_name_is_loaded(path):
    (model := tiny_qwen()).save_pretrained(path)
    wrapper = torch.nn.ModuleDict({"model": type(model)(model.config)})
    ckpt.load(wrapper, path)
    assert torch.equal(logits(wrapper.model), logits(model))


def test_a_buffer_that_the_program_has_changed_stays(path):
    (model := tiny_qwen()).save_pretrained(path)
    scaled = model.model.rotary_emb.inv_freq.div_(4).clone()
    with pytest.warns(ckpt.CheckpointWarning, match="inv_freq"):
        ckpt.load(model, path)
    assert torch.equal(model.model.rotary_emb.inv_freq, scaled)
