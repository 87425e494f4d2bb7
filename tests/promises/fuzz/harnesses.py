"""One harness for each parser: a good input to start from, and a function that has ckpt read another in its place."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import io
import json
import pathlib
import pickle
import types
import uuid
import warnings
import zoneinfo

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import ckpt
from ckpt.core.values import Encoded, decode_value, encode_value
from ckpt.storage import open_storage
from ckpt.strategies.folder import Marker
from ckpt.strategies.foreign import PlainFile
from ckpt.strategies.torch_save.pickles import materialize, open_archive, restricted_loads
from ckpt.tools.highlights import summary
from ckpt.tools.previews import outline
from tests.promises.fuzz import runs, trainers
from tests.promises.fuzz.forgery import manifest_of, replace_file, seal, with_length
from tests.promises.fuzz.reading import of_json, reading

PLAIN = [
    *({1: (2.5, None)}, {3}, frozenset([4]), b"ab", bytearray(b"c"), 2**70, 1j, range(3), torch.Size([2])),
    *(collections.deque([1], 2), collections.OrderedDict(a=1), collections.Counter(a=2), torch.float16),
    *(collections.defaultdict(list, a=[1]), np.arange(4).reshape(2, 2), np.float32(1), torch.device("cpu")),
]


def _state():
    weight = torch.arange(12.0).reshape(4, 3)
    return {"w": weight, "tied": weight, "by": {7: torch.ones(2)}, "pair": (torch.tensor(1), "a"), "raw": b"xy"}


def _saved(folder, backend="safetensors"):
    ckpt.save(_state(), folder, backend=backend)
    return folder


def manifest(folder):
    return reading(folder, json.dumps(manifest_of(_saved(folder))).encode(), lambda data: seal(folder, data))


def placements(folder):
    fields = manifest_of(_saved(folder))
    start, fields["placements"] = json.dumps(fields["placements"]).encode(), []
    fields["files"].append({"name": "placements.json", "role": "placements", "rank": 0})
    seal(folder, json.dumps(fields).encode())
    return reading(folder, start, lambda data: replace_file(folder, "placements.json", data))


def marker(folder):
    def run(data):
        (folder / "marker").write_bytes(data)
        Marker.read(open_storage(folder), "marker")

    folder.mkdir()
    return b'{"created": 1.5, "owns": ["a", "b/c"]}', run


def _decoding(value):
    good = encode_value(value, "value")
    return of_json(good.tree, lambda tree: decode_value(Encoded(tree, good.raw), "value"))


def values(folder):
    ones = torch.ones(2, 2)
    per_channel = torch.quantize_per_channel(ones, torch.ones(2), torch.zeros(2, dtype=torch.int64), 0, torch.qint8)
    quantized = [torch.quantize_per_tensor(ones, 0.5, 0, dtype) for dtype in (torch.qint8, torch.quint4x2)]
    return _decoding([*PLAIN, ones, ones.to_sparse(), per_channel, *quantized])


def library_values(folder):
    zones = datetime.timezone(datetime.timedelta(hours=1)), zoneinfo.ZoneInfo("UTC")
    times = datetime.date(2020, 1, 2), datetime.time(3, tzinfo=zones[0]), datetime.datetime(2020, 1, 2, tzinfo=zones[1])
    texts = pathlib.Path("a"), pathlib.PureWindowsPath("c:/a"), decimal.Decimal("1.5"), uuid.UUID(int=1)
    return _decoding([*times, *texts, slice(1, None), argparse.Namespace(a=1), types.SimpleNamespace(b=2)])


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    rate: float


class Table(dict):
    pass


class Label(str):
    pass


Phase, Access = enum.Enum("Phase", "WARM COLD"), enum.IntFlag("Access", "READ WRITE")
Pair = collections.namedtuple("Pair", "first second")


def instances(folder):
    return _decoding([Settings(0.5), Table(a=1), {Label("a"): Phase.WARM}, Access.READ | Access.WRITE, Pair(1, 2)])


def preview(folder):
    """A listing reads values with a parser of its own, and puts the positions of loaders into words."""
    positions = [
        ckpt.ElasticSampler(range(8)).state_dict(),
        {"place": [1, 2], "sizes": [2, 1, 1, 8]},
        {"tracked_loader": 1, "taken": 2, "is_over": False, "epochs": [None, 1]},
        {"_snapshot": {"_snapshot_step": 2}, "_steps_since_snapshot": 1, "_iterator_finished": False},
    ]
    good = encode_value([*PLAIN, torch.tensor(0.5), Settings(0.5), {(1, "a"): 2}, *positions], "value")

    def run(tree):
        shown = outline(tree, good.raw)
        for item in (shown, *shown) if isinstance(shown, list) else (shown,):
            summary(item, 160)

    return of_json(good.tree, run)


def data_file_index(folder):
    (file,) = (file for file in manifest_of(_saved(folder))["files"] if file["role"] == "tensors")
    whole = (folder / file["name"]).read_bytes()
    rest = whole[file["head"] : -file["tail"]], whole[-file["tail"] :]
    return reading(folder, whole[8 : file["head"]], lambda d: replace_file(folder, file["name"], with_length(d), *rest))


def _listed(backend, pattern):
    def harness(folder):
        (file,) = _saved(folder, backend).glob(pattern)
        return reading(folder, file.read_bytes(), lambda data: replace_file(folder, file.name, data))

    return harness


def huggingface_header(folder):
    folder.mkdir()
    whole = safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.zeros(0, 2), "c": torch.tensor(1)})
    end, file = 8 + int.from_bytes(whole[:8], "little"), folder / "model.safetensors"
    return reading(folder, whole[8:end], lambda data: file.write_bytes(with_length(data) + whole[end:]))


def _weight_index(single, save):
    def harness(folder):
        folder.mkdir()
        files = {name: single.replace(".", f"-0000{number}-of-00002.") for number, name in enumerate("ab", 1)}
        for name, file in files.items():
            save({name: torch.ones(2)}, folder / file)
        return reading(
            folder, json.dumps({"weight_map": files}).encode(), (folder / f"{single}.index.json").write_bytes
        )

    return harness


def dcp_metadata(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"w": torch.ones(4, 3), "n": {"step": 3}}, checkpoint_id=folder, no_dist=True)
    return reading(folder, (folder / ".metadata").read_bytes(), (folder / ".metadata").write_bytes)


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
        return reading(folder, file.read_bytes(), file.write_bytes)

    return harness


HARNESSES = {
    **{f.__name__: f for f in (manifest, placements, marker, values, library_values, instances, data_file_index)},
    **{f.__name__: f for f in (huggingface_header, dcp_metadata, unpickler, archive, preview)},
    "huggingface_index": _weight_index("model.safetensors", safetensors.torch.save_file),
    "pytorch_model_index": _weight_index("pytorch_model.bin", torch.save),
    "torch_file": _torch_file(True),
    "legacy_torch_file": _torch_file(False),
    "zarr_group": _listed("zarr-zstd", "zarr.json"),
    "zarr_index": _listed("zarr-zstd", "*.chunks.json"),
    "torch_dist_index": _listed("torch_dist", "*.blocks.json"),
    **runs.HARNESSES,
    **trainers.HARNESSES,
}
