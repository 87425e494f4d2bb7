"""A checkpoint that asks for too much is refused, with the reason, before the memory is spent."""

import json
import os
import pickle
import re
import resource
import subprocess
import sys
import zipfile
from collections import deque
from pathlib import Path

import pytest
import torch

import ckpt
from ckpt.core.manifest import Manifest, TensorEntry
from ckpt.core.placement import BoxSeries
from ckpt.storage import open_storage
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.torch_save.pickles import materialize, restricted_loads
from tests.promises.fuzz.forgery import edit_manifest, manifest_of, replace_file, seal, with_length

HEADROOM = 512 << 20
CPU_SECONDS = 60
"""For all cases together. Without their checks, some would run for years."""
HUGE = 1 << 30
RANGE = {"range": [0, 2**40, 1]}


def forged(change, backend="safetensors"):
    def make(folder):
        ckpt.save({"w": torch.ones(4), "n": 1, "raw": b"xy"}, folder, backend=backend)
        change(folder)

    return make


def manifest(change, backend="safetensors"):
    return forged(lambda folder: edit_manifest(folder, change), backend)


def tensor(backend="safetensors", **fields):
    return manifest(lambda m: m["tensors"]["w"].update(fields), backend)


def value(tree):
    return manifest(lambda m: m["values"]["n"].update(tree=tree))


def shards(*runs):
    return manifest(lambda m: m.update(placements=[[], list(runs)]))


def listed(backend, pattern, old, new):
    def change(folder):
        (file,) = folder.glob(pattern)
        replace_file(folder, file.name, re.sub(old, new, file.read_bytes()))

    return forged(change, backend)


def only_file(name, data):
    def make(folder):
        folder.mkdir()
        (folder / name).write_bytes(data)

    return make


def header(shape):
    text = json.dumps({"w": {"dtype": "U8", "shape": shape, "data_offsets": [0, HUGE]}}).encode()
    return only_file("model.safetensors", with_length(text))


def expanded(folder):
    folder.mkdir()
    torch.save({"w": torch.ones(1).expand(HUGE)}, folder / "model_world_size_1_rank_0.pt")


def long_value(folder):
    (name,) = (file["name"] for file in manifest_of(folder)["files"] if file.get("value_bytes"))
    text = json.dumps({"value:raw": {"dtype": "U8", "shape": [HUGE], "data_offsets": [0, HUGE]}}).encode()
    replace_file(folder, name, with_length(text), b"", bytes(8))
    edit_manifest(folder, lambda m: m["files"][-1].update(size=2 * HUGE))


def doubled(times):
    """Opcodes that put the object on the stack twice into a tuple, again and again."""
    return b"q\0h\0\x86" * times


def filled_late(count):
    """Each list is filled only after the one above it has taken it twice, so none is large when it is referred to."""
    lists = b"".join(b"]q%c" % slot for slot in range(count))
    return (
        lists + b"".join(b"(h%ch%ce0" % (slot - 1, slot - 1) for slot in range(count - 1, 0, -1)) + b"h%c" % (count - 1)
    )


def archived(opcodes):
    def make(folder):
        folder.mkdir()
        with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
            archive.writestr("archive/data.pkl", b"\x80\x02" + opcodes + b".")

    return make


def legacy(opcodes):
    head = (torch.serialization.MAGIC_NUMBER, 1001, {"little_endian": True})
    return only_file("pytorch_model.bin", b"".join(pickle.dumps(part, 2) for part in head) + opcodes + b".].")


def views(container, name="pytorch_model.bin"):
    def make(folder):
        folder.mkdir()
        base = torch.ones(1 << 18)
        torch.save({"views": container(base[start:] for start in range(1000))}, folder / name)

    return make


PICKLES = {
    "deep list": (b"]" * 10**6 + b"a" * (10**6 - 1), "levels of nesting"),
    "deep key": (b"})" + b"\x85" * 10**6 + b"Ns", "levels of nesting"),
    "deep slice": (b"cbuiltins\nslice\nq\0" + b"h\0" * 10**5 + b"N" + b"\x85R" * 10**5, "levels of nesting"),
    "shared value": (b"}Vw\n)" + doubled(100) + b"s", "would multiply"),
    "shared key": (b"})" + doubled(100) + b"Ns", "would multiply"),
    "shared by DUP": (b"})" + b"2\x86" * 100 + b"Ns", "would multiply"),
    "copied list": (
        b"(cbuiltins\nlist\nq\0(" + b"N" * 10**5 + b"l\x85q\1" + b"h\0h\1R" * 10**4 + b"l",
        "would multiply",
    ),
    "filled late": (filled_late(100), "contains itself"),
    "hidden by a frame": (b"\x95" + (2).to_bytes(8, "little") + b"J\0\0\0\0", "beyond its frame"),
}
CONTAINERS = {"archive": archived, "legacy": legacy, "DCP": lambda opcodes: only_file(".metadata", opcodes + b".")}

CASES = {
    **{
        f"{name} in {place}": (make(opcodes), reason)
        for name, (opcodes, reason) in PICKLES.items()
        for place, make in CONTAINERS.items()
    },
    "second name": (archived(b"ctorch._utils\n_rebuild_parameter\n]\x85R"), "holds no tensor"),
    "views as tensors": (views(list), "files hold"),
    "views in a value": (views(deque), "files hold"),
    "views in many values": (views(lambda made: [torch.ones(1), *(deque([view]) for view in made)]), "files hold"),
    "views in a rank's value": (views(deque, "model_world_size_1_rank_0.pt"), "bytes of views"),
    "manifest size": (
        forged(lambda folder: os.truncate(folder / "manifest.json", 3 * HUGE)),
        "bytes, and ckpt's limit",
    ),
    "manifest nesting": (forged(lambda folder: seal(folder, b'{"a":' + b"[" * 10**6)), "not valid JSON"),
    "ranks": (manifest(lambda m: m.update(world_size=2**40)), "ranks, and ckpt's limit"),
    "ranks in a name": (only_file(f"model_world_size_{2**40}_rank_0.pt", b""), "ranks, and ckpt's limit"),
    "holders": (manifest(lambda m: m["values"]["n"].update(ranks=[[0, 2**40]])), "ranks for one value"),
    "block size": (manifest(lambda m: m.update(block_bytes=HUGE)), "block_bytes"),
    "name": (manifest(lambda m: m.update(attachments=["a" * 300])), "over the limit"),
    "index size": (manifest(lambda m: m["files"][0].update(size=2 * HUGE, head=HUGE)), "cut short"),
    "value size": (forged(long_value), "cut short"),
    "dimensions": (tensor(shape=[1] * 65), "64 dimensions"),
    "empty but vast": (tensor(shape=[0, 2**62, 2**62]), "too large for any tensor"),
    "nesting": (tensor(path=["a"] * 5000), "levels of nesting"),
    "tie": (tensor(tied_to="nothing"), "ties a tensor"),
    **{f"{name} shape": (tensor(name, shape=[HUGE]), "files hold") for name in ("safetensors", "zarr", "torch_dist")},
    "zstd shape": (tensor("zarr-zstd", shape=[2**40]), "files hold"),
    "shards": (shards([0, [0], [0], 2**40, 0, [0]]), "shards of one tensor"),
    "shards outside": (shards([0, [0], [2**40], 1, 0, [0]]), "do not fit"),
    "overlap hides gap": (shards([0, [0], [2], 2, 0, [0]]), "leaves a gap"),
    **{f"{kind} of range": (value({kind: RANGE}), "malformed") for kind in ("tuple", "set", "Counter", "torch.Size")},
    "shape of text": (value({"tensor": ["dense", "uint8", ["a", HUGE], {"raw": [0, 0]}]}), "counts"),
    "decompressed size": (listed("zarr-zstd", "zarr.json", rb'_shape":\[4', b'_shape":[%d' % HUGE), "in a chunk"),
    "chunks": (listed("zarr", "zarr.json", rb'"shape":\[4', b'"shape":[%d' % 2**40), "chunks, and ckpt's limit"),
    "chunk size": (listed("zarr-zstd", "*.chunks.json", rb"\[\d+", b"[%d" % HUGE), "cut short"),
    "zip record": (listed("torch_dist", "*.blocks.json", rb'@0":\[\d+', b'@0":[%d' % HUGE), "malformed"),
    "header size": (only_file("model.safetensors", HUGE.to_bytes(8, "little")), "cut short"),
    "header shape": (header([HUGE]), "cut short"),
    "header shape of text": (header(["a", HUGE]), "counts"),
    "pickle memo": (only_file(".metadata", b"\x80\x02Nr\x00\x00\x00\x40."), "claims"),
    "pickle length": (only_file(".metadata", b"\x80\x05\x96" + HUGE.to_bytes(8, "little")), "claims"),
    "pickle bytearray": (only_file(".metadata", b"cbuiltins\nbytearray\n(I%d\ntR." % HUGE), "TypeError"),
    "pickle range": (only_file(".metadata", b"cbuiltins\nlist\n(cbuiltins\nrange\n(I%d\ntRtR." % HUGE), "TypeError"),
    "stride of zero": (expanded, "more bytes than its storage"),
}


def read_under_a_cap(root):
    """The subprocess. It prints how the read of each folder ended."""
    size = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_AS, (size + HEADROOM,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    endings = {}
    for folder in root.iterdir():
        try:
            endings[folder.name] = f"returned {list(ckpt.read(folder))}"
        except Exception as error:
            endings[folder.name] = f"{type(error).__name__}: {error}".replace(str(folder), "")
    print(json.dumps(endings))


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    root = tmp_path_factory.mktemp("forged")
    for name, (make, _) in CASES.items():
        make(root / name)
    ckpt.save({"zeros": torch.zeros(80 << 20, dtype=torch.uint8)}, root / "honest", backend="zarr-zstd")
    # Each thread's own arena would count against the cap.
    environment, command = os.environ | {"MALLOC_ARENA_MAX": "1"}, [sys.executable, "-m", __name__, root]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_under_a_cap_on_memory_and_time(endings, case):
    assert endings[case].startswith("CorruptCheckpointError") and "MemoryError" not in endings[case]
    assert CASES[case][1] in endings[case]


def test_what_compresses_best_is_still_read(endings):
    assert endings["honest"] == "returned ['zeros']"


def test_real_sizes_are_within_the_limits(path):
    ranks, rows = 16384, 64
    entry = TensorEntry(("w",), "float32", (ranks * rows, 1 << 18))  # A terabyte.
    placement = (BoxSeries(0, (0, 0), (rows, 1 << 18), ranks, 1, (rows, 0)),)
    large = Manifest(backend="safetensors", world_size=ranks, placements=(placement,))
    large = large.model_copy(update={"tensors": dict.fromkeys(range(10**6), entry)})
    large.check_limits("a large checkpoint")
    assert Checkpoint(open_storage(path), large).owners(0, entry.shape)[1] == list(range(ranks))


def test_trusted_lists_that_share_their_items_are_not_multiplied_out():
    nested = [range(10**12)]
    for _ in range(60):
        nested = [nested, nested]
    result = materialize(restricted_loads(pickle.dumps(nested), "a pickle", allow_pickle=True))
    for _ in range(60):
        result = result[1]
    assert result == [range(10**12)]


if __name__ == "__main__":
    read_under_a_cap(Path(sys.argv[1]))
