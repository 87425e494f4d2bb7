"""One harness for each parser: a good input to start from, and a function that has ckpt read another in its place."""

import collections
import io
import json
import pickle
import warnings

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import ckpt
from ckpt.core.values import Encoded, decode_value, encode_value
from ckpt.pipeline.slabs import unread
from ckpt.state.saved import SavedTree
from ckpt.storage import open_storage
from ckpt.strategies.folder import Marker
from ckpt.strategies.foreign import PlainFile
from ckpt.strategies.registry import open_checkpoint
from ckpt.strategies.torch_save.pickles import materialize, open_archive, restricted_loads
from tests.promises.fuzz.forgery import manifest_of, replace_file, seal, with_length

PLAIN = [
    *({1: (2.5, None)}, {3}, frozenset([4]), b"ab", bytearray(b"c"), 2**70, 1j, range(3), torch.Size([2])),
    *(collections.deque([1], 2), collections.OrderedDict(a=1), collections.Counter(a=2), torch.float16),
    *(collections.defaultdict(list, a=[1]), np.arange(4).reshape(2, 2), np.float32(1), torch.device("cpu")),
]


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


def _state():
    weight = torch.arange(12.0).reshape(4, 3)
    return {"w": weight, "tied": weight, "by": {7: torch.ones(2)}, "pair": (torch.tensor(1), "a"), "raw": b"xy"}


def _saved(folder, backend="safetensors"):
    ckpt.save(_state(), folder, backend=backend)
    return folder


def _reading(folder, start, write):
    def run(data):
        write(data)
        read_all(folder)

    return start, run


def manifest(folder):
    return _reading(folder, json.dumps(manifest_of(_saved(folder))).encode(), lambda data: seal(folder, data))


def placements(folder):
    fields = manifest_of(_saved(folder))
    start, fields["placements"] = json.dumps(fields["placements"]).encode(), []
    fields["files"].append({"name": "placements.json", "role": "placements", "rank": 0})
    seal(folder, json.dumps(fields).encode())
    return _reading(folder, start, lambda data: replace_file(folder, "placements.json", data))


def marker(folder):
    def run(data):
        (folder / "marker").write_bytes(data)
        Marker.read(open_storage(folder), "marker")

    folder.mkdir()
    return b'{"created": 1.5, "owns": ["a", "b/c"]}', run


def values(folder):
    ones = torch.ones(2, 2)
    per_channel = torch.quantize_per_channel(ones, torch.ones(2), torch.zeros(2, dtype=torch.int64), 0, torch.qint8)
    quantized = [torch.quantize_per_tensor(ones, 0.5, 0, dtype) for dtype in (torch.qint8, torch.quint4x2)]
    good = encode_value([*PLAIN, ones, ones.to_sparse(), per_channel, *quantized], "value")

    def run(data):
        try:
            tree = json.loads(data)
        except (ValueError, RecursionError):
            return
        decode_value(Encoded(tree, good.raw), "value")

    return json.dumps(good.tree).encode(), run


def data_file_index(folder):
    (file,) = (file for file in manifest_of(_saved(folder))["files"] if file["role"] == "tensors")
    whole = (folder / file["name"]).read_bytes()
    rest = whole[file["head"] : -file["tail"]], whole[-file["tail"] :]
    return _reading(
        folder, whole[8 : file["head"]], lambda d: replace_file(folder, file["name"], with_length(d), *rest)
    )


def _listed(backend, pattern):
    def harness(folder):
        (file,) = _saved(folder, backend).glob(pattern)
        return _reading(folder, file.read_bytes(), lambda data: replace_file(folder, file.name, data))

    return harness


def huggingface_header(folder):
    folder.mkdir()
    whole = safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.zeros(0, 2), "c": torch.tensor(1)})
    end, file = 8 + int.from_bytes(whole[:8], "little"), folder / "model.safetensors"
    return _reading(folder, whole[8:end], lambda data: file.write_bytes(with_length(data) + whole[end:]))


def huggingface_index(folder):
    folder.mkdir()
    for name in "ab":
        safetensors.torch.save_file({name: torch.ones(2)}, folder / f"{name}.safetensors")
    start = json.dumps({"weight_map": {name: f"{name}.safetensors" for name in "ab"}}).encode()
    return _reading(folder, start, (folder / "model.safetensors.index.json").write_bytes)


def dcp_metadata(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"w": torch.ones(4, 3), "n": {"step": 3}}, checkpoint_id=folder, no_dist=True)
    return _reading(folder, (folder / ".metadata").read_bytes(), (folder / ".metadata").write_bytes)


def unpickler(folder):
    return pickle.dumps(PLAIN, 4), lambda data: materialize(restricted_loads(data, "a pickle"))


def archive(folder):
    def run(data):
        (folder / "a.pt").write_bytes(data)
        materialize(open_archive(PlainFile(open_storage(folder), "a.pt"), 0, len(data)))

    folder.mkdir()
    torch.save({"t": torch.ones(3, 2).t(), "e": torch.ones(1).expand(4), "plain": PLAIN}, stream := io.BytesIO())
    return stream.getvalue(), run


def _torch_file(is_zip):
    def harness(folder):
        folder.mkdir()
        model, file = torch.nn.Linear(2, 2), folder / "pytorch_model.bin"
        model(torch.ones(2)).sum().backward()
        (optimizer := torch.optim.Adam(model.parameters())).step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "sparse": torch.eye(2).to_sparse()}
        torch.save(state | _state(), file, _use_new_zipfile_serialization=is_zip)
        return _reading(folder, file.read_bytes(), file.write_bytes)

    return harness


HARNESSES = {
    **{f.__name__: f for f in (manifest, placements, marker, values, data_file_index)},
    **{f.__name__: f for f in (huggingface_header, huggingface_index, dcp_metadata, unpickler, archive)},
    "torch_file": _torch_file(True),
    "legacy_torch_file": _torch_file(False),
    "zarr_group": _listed("zarr-zstd", "zarr.json"),
    "zarr_index": _listed("zarr-zstd", "*.chunks.json"),
    "torch_dist_index": _listed("torch_dist", "*.blocks.json"),
}
