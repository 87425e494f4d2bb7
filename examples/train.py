"""Train a small transformer with FSDP2. Stop it at any time and run it again, on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/train.py --root runs/example
"""

import argparse
import logging
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckpt import CheckpointManager

TEXT = """The keeper of the lighthouse wrote in her log every night, in case the sea took the tower before the morning.
She noted the wind, the height of the tide, the oil left in the lamp and the name of each ship that had passed.
When the storm came at last, it broke the glass and put out the light, and she rowed to the shore with the book.
Three new keepers came in the spring. They opened the log at its last full page, and carried on from that line.
"""
CONTEXT, ROWS_PER_RANK = 32, 2

log = logging.getLogger("train")


class Transformer(nn.Module):
    def __init__(self, width=128, depth=4):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.1, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(width, 256)

    def forward(self, ids):
        hidden = self.tokens(ids) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, ids.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return {"logits": self.head(hidden.flatten(0, 1))}


def build(name):
    """The model, and the text as its tokens."""
    if name is None:
        return Transformer(), list(TEXT.encode())
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    return model, AutoTokenizer.from_pretrained(name).encode(TEXT)


def loss_of(model, rows):
    return nn.functional.cross_entropy(model(rows[:, :-1])["logits"].flatten(0, -2), rows[:, 1:].flatten())


@torch.no_grad()
def evaluate(model, rows):
    loss = loss_of(model.eval(), rows)
    model.train()
    return loss.item()


def main(args):
    device = torch.device(args.device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    rank, world_size = dist.get_rank(), dist.get_world_size()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("ckpt").setLevel(logging.INFO)  # One line for each save and load.
    log.setLevel(logging.INFO)
    log.info("rank %d is process %d", rank, os.getpid())
    log.disabled = rank != 0

    torch.manual_seed(0)
    model, tokens = build(args.model)
    mesh = init_device_mesh(device.type, (world_size,))
    for block in next(module for module in model.modules() if isinstance(module, nn.ModuleList)):
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if args.model else 1e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=20)
    windows = torch.tensor(tokens, device=device).unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(1 + rank)  # Each rank draws its own rows and dropout masks.

    with CheckpointManager(model, optimizer, scheduler, root=args.root, every=args.every) as manager:
        start = manager.resume()
        log.info("start at step %d, eval loss %r", start, evaluate(model, windows[:2]))
        for step in range(start, args.steps):
            loss = loss_of(model, windows[torch.randint(len(windows), (ROWS_PER_RANK,))])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            log.info("step %d loss %r", step + 1, loss.item())
            manager.step()
    log.info("end, eval loss %r", evaluate(model, windows[:2]))
    dist.barrier()  # A rank that leaves while another is in its last collective can abort that one.
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--model", help="a Hugging Face causal language model to train instead")
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True) or "cpu")
    main(parser.parse_args())
