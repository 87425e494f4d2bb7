import dataclasses

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

from ckpt.interop.huggingface import Trainer
from tests.hosts.jobs import BATCH, SAMPLES, cpu

transformers.LlamaForCausalLM, transformers.Trainer  # noqa: B018  They are imported before the ranks are forked.


def model_of(is_random=False):
    sizes = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, attention_dropout=0.2 * is_random, tie_word_embeddings=True
    )
    return transformers.LlamaForCausalLM(config)


def texts(count=SAMPLES):
    return [{"input_ids": row} for row in torch.randint(3, 31, (count, 8), generator=torch.Generator().manual_seed(1))]


class Texts(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(texts())


def masking(rows, share=0.2):
    tokens = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": tokens.masked_fill(torch.rand(tokens.shape) < share, 0), "labels": tokens}


def train(job, step, outcome):
    options, batch = dict(job.options), BATCH // dist.get_world_size()
    model, inspect = model_of(job.is_random), options.pop("inspect", lambda trainer: None)
    if options.pop("lora", False):
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    data, callbacks = options.pop("data", texts)(), options.pop("callbacks", list)()
    subclass = options.pop("subclass", lambda base: base)
    cpu.use_accelerates_plugins()
    if job.layout.startswith("fsdp2"):
        kind = "FULL_STATE_DICT" if job.layout.endswith("full") else "SHARDED_STATE_DICT"
        options |= {
            "fsdp": True,
            "fsdp_config": {"version": 2, "state_dict_type": kind, "cpu_ram_efficient_loading": False},
        }
    elif job.layout.startswith("zero"):
        cpu.use_deepspeed_without_compiling()
        config = cpu.zero_config(job.layout, "auto") | {
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
        }
        options |= {"deepspeed": config, "bf16": job.layout.endswith("bf16")}
    settings = {
        "max_steps": job.steps,
        "save_steps": job.every,
        "per_device_train_batch_size": batch,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant_with_warmup",
        "warmup_steps": 8,
        "weight_decay": 0.1,
        "logging_steps": 2,
        "optim": "adamw_torch",
    }
    backend = "gloo" if dist.get_world_size() > 1 else None
    arguments = transformers.TrainingArguments(
        str(job.folder), use_cpu=True, ddp_backend=backend, report_to=[], disable_tqdm=True, **settings | options
    )

    class Steps(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            step(state.global_step + 1)

    trainer = subclass(transformers.Trainer if job.is_stock else Trainer)(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=texts(8),
        data_collator=lambda rows: masking(rows, 0.2 * job.is_random),
        callbacks=[Steps(), *callbacks],
        **({"checkpointing": job.checkpointing} if job.checkpointing else {}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    is_empty = job.is_stock and job.resume is True and not list(job.folder.glob("checkpoint-*"))
    trainer.train(resume_from_checkpoint=None if is_empty else job.resume)
    assert isinstance(next(model.parameters()), DTensor) == job.layout.startswith("fsdp2")
    outcome.take_weights(
        cpu.zero_weights(trainer.deepspeed) if trainer.is_deepspeed_enabled else model.named_parameters()
    )
    outcome.notes = dataclasses.asdict(trainer.state) | {"inspected": inspect(trainer)}
