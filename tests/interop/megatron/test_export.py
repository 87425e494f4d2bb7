"""A Megatron checkpoint becomes the Hugging Face folder that its weights came from, without megatron-core."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

import ckpt
from ckpt import CheckpointManager
from ckpt.interop.megatron import load_state_dict_to_megatron_qwen2
from ckpt.tools.main import main
from tests.support.megatron_models import TOKENS, gpt_chunks, tiny_model, use_layout
from tests.support.megatron_training import save_with_megatron
from tests.support.ranks import run_ranks

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The model's type and settings, the layout, the options of its chunks, and who saves it.
CASES = {
    "qwen2": ("qwen2", {}, (2, 2, 2), {}, "manager"),
    "tied qwen2": ("qwen2", {"tie_word_embeddings": True}, (2, 2, 2), {"vocab_multiple": 128}, "save"),
    "qwen3": ("qwen3", {"head_dim": 12}, (2, 2, 2), {"transformer_engine_names": True}, "save"),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}, (2, 2, None), {}, "save"),
    "torch_dist": ("qwen2", {}, (2, 2, None), {}, "megatron"),
    "tied llama on one stage": ("llama", {"head_dim": 6, "tie_word_embeddings": True}, (4, 1, None), {}, "save"),
}

# None in sys.modules makes an import fail as it does where the package is not installed.
WITHOUT_MEGATRON = """
import json, sys
sys.modules["megatron"] = None
from ckpt.tools.main import main
sys.exit(max(main(arguments) for arguments in json.loads(sys.argv[1])))
"""


def loaded_chunks(folder, config, dtype=torch.float32, **options):
    chunks = gpt_chunks(config, dtype=dtype, **options)
    load_state_dict_to_megatron_qwen2(folder, chunks, config, dtype, tie_word_embeddings=config.tie_word_embeddings)
    return chunks


def save(saver, chunks, config, path):
    if saver == "manager":
        CheckpointManager(chunks, processing_class=config).save_checkpoint(path)
    elif saver == "save":
        ckpt.save({"model": chunks}, path)
    else:
        save_with_megatron({"model": chunks[0].sharded_state_dict()}, path)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder for each case, with the `original` model and what Megatron ranks `saved` of it."""
    root, configs = tmp_path_factory.mktemp("export"), {}
    for name, (model_type, settings, *_) in CASES.items():
        model = tiny_model(model_type, **settings)
        model.save_pretrained(root / name / "original")
        configs[name] = model.config

    def job():
        for name, (_, _, layout, options, saver) in CASES.items():
            use_layout(*layout)
            chunks = loaded_chunks(root / name / "original", configs[name], **options)
            save(saver, chunks, configs[name], root / name / "saved")

    run_ranks(4, job)
    return root


@pytest.fixture(scope="module")
def exported(root):
    commands = []
    for name, (*_, saver) in CASES.items():
        config = [] if saver == "manager" else ["--hf-config", str(root / name / "original")]
        commands.append(["export", str(root / name / "saved"), str(root / name / "exported"), *config])
    subprocess.run([sys.executable, "-c", WITHOUT_MEGATRON, json.dumps(commands)], check=True, timeout=120)
    return {name: root / name / "exported" for name in CASES}


def assert_same_weights(folder, original):
    actual, expected = (safetensors.torch.load_file(path / "model.safetensors") for path in (folder, original))
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name


def logits(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        return model(TOKENS).logits


@pytest.mark.parametrize("name", CASES)
def test_the_export_is_the_original_model_with_no_padding(name, root, exported):
    assert_same_weights(exported[name], root / name / "original")
    assert torch.equal(logits(exported[name]), logits(root / name / "original"))


def test_a_checkpoint_with_no_config_asks_for_one(root, tmp_path, capsys):
    assert main(["export", str(root / "qwen3" / "saved"), str(tmp_path / "out")]) == 2
    assert "--hf-config" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"num_hidden_layers": 6, "layer_types": None},
        {"num_hidden_layers": 10, "layer_types": None},
        {"num_key_value_heads": 4},
        {"intermediate_size": 24},
        {"vocab_size": 200},
        {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
    ],
    ids=str,
)
def test_the_config_of_another_model_is_refused(change, root, tmp_path):
    config = json.loads((root / "qwen2" / "original" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    assert main(["export", str(root / "qwen2" / "saved"), str(tmp_path / "out"), "--hf-config", str(tmp_path)]) == 2
    assert not (tmp_path / "out").exists()


def test_smollm2_comes_back_bit_for_bit_from_tp3_and_pp2(path, tmp_path):
    original = Path(huggingface_hub.snapshot_download(SMOL, allow_patterns=["config.json", "model.safetensors"]))
    # The settings alone, which spares six ranks the import of transformers.
    config = SimpleNamespace(**transformers.AutoConfig.from_pretrained(original).to_dict())

    def job():
        use_layout(3, 2)
        # 49,152 tokens divide evenly by 3 x 128, and this is to be padded.
        ckpt.save({"model": loaded_chunks(original, config, torch.bfloat16, vocab_multiple=100)}, path)

    run_ranks(6, job)
    assert main(["export", str(path), str(tmp_path / "out"), "--hf-config", str(original)]) == 0
    assert_same_weights(tmp_path / "out", original)
    shutil.rmtree(tmp_path)
