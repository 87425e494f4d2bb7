"""The manager as verl and EasyR1 call theirs. Whatever is stored for transformers, transformers reads back."""

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM
from transformers import PreTrainedTokenizerFast as FastTokenizer

import ckpt
from ckpt import CheckpointManager, FSDPCheckpointManager
from tests.support.disk import before, disk_full, names
from tests.support.ranks import on_ranks, run_ranks
from tests.support.setups import Trainer, ddp, draw, fsdp1
from tests.support.states import assert_same
from tests.support.training import fsdp

TOKENS = torch.tensor([[1, 2, 3, 2]])


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True))
    model.generation_config.max_new_tokens = 17 + seed
    return model


def tokenizer(template="{{ messages[0].content }}"):
    words = Tokenizer(models.WordLevel({"?": 0, "save": 1, "and": 2, "load": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return FastTokenizer(tokenizer_object=words, unk_token="?", chat_template=template)


def files(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_both_names_are_one_class():
    assert issubclass(FSDPCheckpointManager, CheckpointManager)


@on_ranks(2)
def test_a_trainer_saves_and_loads_by_path(path):
    def manager_of(trainer):
        model, optimizer, scheduler = trainer.parts
        return FSDPCheckpointManager(model=model, optimizer=optimizer, lr_scheduler=scheduler, processing_class=None)

    actor = path / "global_step_1" / "actor"
    unbroken = Trainer("fsdp1")
    unbroken.train()
    manager_of(unbroken).save_checkpoint(str(actor))
    assert "manifest.json" in names(actor)
    assert "huggingface" not in names(actor)
    expected = [unbroken.train() for _ in range(2)], unbroken.contents()

    resumed = Trainer("fsdp1", seed=1)
    manager_of(resumed).load_checkpoint(str(actor))

    assert_same(([resumed.train() for _ in range(2)], resumed.contents()), expected)


def test_loading_none_does_nothing():
    untouched = Trainer("bare").train()
    trainer = Trainer("bare")

    CheckpointManager(*trainer.parts).load_checkpoint(None)

    assert trainer.train() == untouched


def test_loading_a_path_without_a_checkpoint_is_an_error(path):
    with pytest.raises(ckpt.CheckpointError, match=path.name):
        CheckpointManager(nn.Linear(2, 2)).load_checkpoint(path)


@pytest.mark.parametrize("owner", [CheckpointManager, CheckpointManager(nn.Identity())], ids=["class", "instance"])
def test_the_random_state_can_be_taken_and_put_back(owner):
    state = owner.get_rng_state()
    expected = draw()

    owner.load_rng_state(state)

    assert draw() == expected
    assert {"cpu", "numpy", "random"} <= state.keys()


def test_transformers_rebuilds_the_model_and_the_tokenizer_whatever_wrapped_it(path):
    wrappers = {"ddp": ddp, "fsdp1": fsdp1, "fsdp2": fsdp, "compiled": lambda m: torch.compile(m, backend="eager")}

    def save():
        for name, wrap in wrappers.items():
            CheckpointManager(wrap(llama()), None, None, tokenizer()).save_checkpoint(path / name)
            assert (path / name / "huggingface" / "config.json").exists(), f"on rank {dist.get_rank()}"

    run_ranks(2, save)

    for name in wrappers:
        folder = path / name / "huggingface"
        config = AutoConfig.from_pretrained(folder)
        assert config.architectures == ["LlamaForCausalLM"], name
        rebuilt = LlamaForCausalLM(config)
        CheckpointManager(rebuilt).load_checkpoint(path / name, select="model")
        assert_same(rebuilt(TOKENS).logits, llama()(TOKENS).logits, name)
        assert GenerationConfig.from_pretrained(folder).max_new_tokens == 17
        assert AutoTokenizer.from_pretrained(folder)("load and save")["input_ids"] == [3, 2, 1]


def test_the_folder_holds_what_the_tokenizer_itself_would_write(path, tmp_path):
    templates = {"default": "{{ messages }}", "tools": "{{ tools }}"}  # The second goes in a folder of its own.
    tokenizer(templates).save_pretrained(tmp_path / "expected")

    with CheckpointManager(llama(), None, None, tokenizer(templates), root=path, every=1) as manager:
        manager.step()

    assert files(path / "step_00000001" / "huggingface").items() >= files(tmp_path / "expected").items()


def test_saving_leaves_the_models_config_as_it_was(path):
    model = llama()

    CheckpointManager(model).save_checkpoint(path)

    assert model.config.to_dict() == llama().config.to_dict()
    assert names(path / "huggingface") == {"config.json", "generation_config.json"}


def test_a_generation_config_that_transformers_would_refuse_to_save_does_not_cost_the_checkpoint(path):
    model = llama()
    model.generation_config.temperature = 0.5  # Without do_sample, as many published models have it.

    CheckpointManager(model).save_checkpoint(path)

    assert GenerationConfig.from_pretrained(path / "huggingface").temperature == 0.5


def test_a_save_that_fails_leaves_the_earlier_files_and_one_that_commits_replaces_them(path):
    CheckpointManager(llama(0), None, None, tokenizer()).save_checkpoint(path)
    earlier = files(path / "huggingface")
    later = CheckpointManager(llama(1), None, None, tokenizer("{{ messages }}"))

    with before("create", disk_full), pytest.raises(ckpt.CheckpointError, match="No space left"):
        later.save_checkpoint(path)
    assert files(path / "huggingface") == earlier

    later.save_checkpoint(path)
    assert GenerationConfig.from_pretrained(path / "huggingface").max_new_tokens == 18
    assert AutoTokenizer.from_pretrained(path / "huggingface").chat_template == "{{ messages }}"


def test_a_tokenizer_that_cannot_be_saved_commits_nothing(path):
    class Broken:
        def save_pretrained(self, folder):
            raise ValueError("no vocabulary")

    with pytest.raises(ckpt.CheckpointError, match="no vocabulary"):
        CheckpointManager(llama(), None, None, Broken()).save_checkpoint(path)

    assert not (path / "manifest.json").exists()


def test_the_trainers_own_files_are_left_alone(path):
    (path / "huggingface").mkdir(parents=True)
    for name in ("dataloader.pt", "huggingface/model.safetensors", "huggingface/README.md"):
        (path / name).write_text(name)
    own = files(path)
    manager = CheckpointManager(llama(), None, None, tokenizer())

    manager.save_checkpoint(path)
    manager.save_checkpoint(path)
    manager.load_checkpoint(path)

    assert files(path).items() > own.items()


def test_a_manager_without_the_tokenizer_loads_a_checkpoint_that_has_one_and_the_reverse(path):
    for saved, loaded in ((tokenizer(), None), (None, tokenizer())):
        CheckpointManager(llama(0), None, None, saved).save_checkpoint(path)
        model = llama(1)

        CheckpointManager(model, None, None, loaded).load_checkpoint(path)

        assert_same(model(TOKENS).logits, llama(0)(TOKENS).logits)


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_export_that_unties_the_head_gets_a_folder_with_its_own_config(tmp_path):
    import peft
    import transformers

    from tests.support.language_models import logits, tiny_qwen

    model = peft.get_peft_model(
        tiny_qwen(tied=True), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    )
    with pytest.warns(UserWarning, match="it is in hf_model/"):
        FSDPCheckpointManager(model, checkpoint_config={"save_contents": ["hf_model"]}).save_checkpoint(tmp_path)

    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf_model")
    assert not exported.config.tie_word_embeddings
    torch.testing.assert_close(logits(exported), logits(model))


@pytest.mark.parametrize("cls", [CheckpointManager, FSDPCheckpointManager])
def test_an_empty_selection_is_refused(tmp_path, cls):
    (manager := cls(nn.Linear(1, 1))).save_checkpoint(path=tmp_path)

    with pytest.raises(ckpt.CheckpointError, match="select"):
        manager.load_checkpoint(path=tmp_path, select=[])
