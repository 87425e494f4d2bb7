"""Train with FSDP2 and generate with vLLM on the same devices, in turns. The toy reward is for even token ids.

torchrun --standalone --nproc-per-node 2 examples/rl_loop.py --model Qwen/Qwen2.5-0.5B
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

from ckpt.interop.vllm import FSDPVLLMShardingManager

PROMPTS_PER_RANK, PROMPT_LENGTH, ANSWER_LENGTH = 16, 4, 4


def train(args):
    """Returns the mean reward of each step."""
    device, world_size = torch.device(args.device), dist.get_world_size()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    training_mesh = init_device_mesh(device.type, (world_size,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=training_mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)

    llm = LLM(
        args.model,
        load_format="dummy",  # Its weights come from the trainer.
        distributed_executor_backend="external_launcher",
        tensor_parallel_size=args.tp,
        enable_sleep_mode=True,
        gpu_memory_utilization=0.5,
        max_model_len=128,
        skip_tokenizer_init=True,
        seed=0,
    )
    engine_mesh = init_device_mesh(device.type, (world_size // args.tp, args.tp), mesh_dim_names=("dp", "tp"))
    generating = FSDPVLLMShardingManager(model, llm, engine_mesh)
    sampling = SamplingParams(max_tokens=ANSWER_LENGTH, ignore_eos=True, detokenize=False)
    torch.manual_seed(dist.get_rank())  # Each rank draws its own prompts.

    history = []
    for step in range(args.steps):
        prompts = torch.randint(model.config.vocab_size, (PROMPTS_PER_RANK, PROMPT_LENGTH), device=device)
        with generating:  # The engine wakes with the current weights, and sleeps again afterwards.
            requests = [{"prompt_token_ids": row} for row in generating.preprocess_data(prompts).tolist()]
            results = llm.generate(requests, sampling, use_tqdm=False)
            answers = torch.tensor([result.outputs[0].token_ids for result in results], device=device)
            answers = generating.postprocess_data(answers)

        rewards = (answers % 2 == 0).float()
        logits = model(torch.cat([prompts, answers[:, :-1]], dim=1)).logits[:, -ANSWER_LENGTH:]
        log_probabilities = torch.distributions.Categorical(logits=logits).log_prob(answers)
        (log_probabilities * (rewards.mean() - rewards)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        dist.all_reduce(total := rewards.mean())
        history.append(total.item() / world_size)
        if dist.get_rank() == 0:
            print(f"step {step + 1} reward {history[-1]:.2f}, sleep freed {generating.freed_bytes} bytes")
    return history


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a Hugging Face causal language model")
    parser.add_argument("--tp", type=int, default=2, help="ranks that share one engine")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True) or "cpu")
    return parser.parse_args()


if __name__ == "__main__":
    args = arguments()
    if torch.device(args.device).type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(args.device))
    train(args)
    dist.barrier()  # A rank that leaves while another is in its last collective can abort that one.
    dist.destroy_process_group()
