"""What the harnesses have in common."""

import json

from ckpt.pipeline.slabs import unread
from ckpt.state.saved import SavedTree
from ckpt.storage import open_storage
from ckpt.strategies.registry import open_checkpoint


def read_all(folder):
    """What a read and a verify do, without the agreement among ranks, which makes any error a CheckpointError."""
    checkpoint = open_checkpoint(open_storage(folder))

    def tensor(key, entry):
        shard = unread(checkpoint, key)
        checkpoint.blocks(key)
        checkpoint.read([shard])

    SavedTree(checkpoint.manifest).build((), tensor, checkpoint.value)
    for name in checkpoint.manifest.attachments:
        checkpoint.attachment(name)
    checkpoint.verify()


def reading(folder, start, write, read=read_all):
    """The harness that puts its input in place with `write`, and then reads the folder."""

    def run(data):
        write(data)
        read(folder)

    return start, run


def of_json(start, run):
    """The harness for a function that takes a tree. An input that is not JSON is passed over."""

    def parse_and_run(data):
        try:
            tree = json.loads(data)
        except (ValueError, RecursionError):
            return
        run(tree)

    return json.dumps(start).encode(), parse_and_run
