import json
import math

import pytest
import xxhash

import ckpt
from ckpt.core.box import Box
from ckpt.core.manifest import FORMAT_VERSION, Manifest, StoredFile, TensorEntry, ValueEntry
from ckpt.core.placement import compress

MANIFEST = Manifest(
    backend="safetensors",
    attempt="7f2c",
    world_size=2,
    tensors={"layers.0": TensorEntry(("layers", 0), "bfloat16", (4, 3))},
    values={"step": ValueEntry(("step",), 7), "rng": ValueEntry(("rng",), ranks=((0, 2),), per_rank=True)},
    placements=(compress([(Box((0, 0), (2, 3)), 0), (Box((2, 0), (2, 3)), 1)]),),
    files=(StoredFile("rank0-7f2c.safetensors", "tensors", 0, 200, 120, 8, "00ff"),),
)


def resealed(change):
    """The manifest with other fields, under a checksum that is right for them."""
    fields = json.loads(MANIFEST.to_bytes())
    del fields["xxh3"]
    change(fields)
    covered = json.dumps(fields)[1:]
    return f'{{"xxh3":"{xxhash.xxh3_64_hexdigest(covered.encode())}",{covered}'.encode()


def test_a_manifest_is_json_with_a_version_and_comes_back_equal():
    assert json.loads(MANIFEST.to_bytes())["version"] == FORMAT_VERSION
    assert Manifest.from_bytes(MANIFEST.to_bytes(), "here") == MANIFEST


def test_metrics_need_not_be_finite():
    data = MANIFEST.model_copy(update={"metrics": {"loss": math.nan, "best": -math.inf}}).to_bytes()

    metrics = Manifest.from_bytes(data, "here").metrics

    assert math.isnan(metrics["loss"]) and metrics["best"] == -math.inf


def test_every_flipped_bit_and_every_truncation_is_corruption():
    data = MANIFEST.to_bytes()
    flipped = [data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :] for at in range(len(data)) for bit in range(8)]

    for damaged in flipped + [data[:length] for length in range(len(data))]:
        with pytest.raises(ckpt.CorruptCheckpointError, match="run/manifest"):
            Manifest.from_bytes(damaged, "run/manifest.json")


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (resealed(lambda fields: fields.update(version=FORMAT_VERSION + 1, tensors="a new layout")), "upgrade"),
        (b'{"name": "a web app"}', "not written by ckpt"),
    ],
    ids=["newer", "foreign"],
)
def test_a_manifest_that_is_not_ours_to_read_is_refused_without_being_called_corrupt(data, advice):
    with pytest.raises(ckpt.CheckpointError, match=advice) as refusal:
        Manifest.from_bytes(data, "here")

    assert not isinstance(refusal.value, ckpt.CorruptCheckpointError)


@pytest.mark.parametrize("name", ["../outside", "/absolute", "a/../../b", ""])
def test_a_file_outside_the_folder_is_refused(name):
    with pytest.raises(ckpt.CorruptCheckpointError, match=r"files\.0\.name"):
        Manifest.from_bytes(resealed(lambda fields: fields["files"][0].update(name=name)), "here")


@pytest.mark.parametrize("change", [{"dtype": "float13"}, {"shape": [-1]}], ids=["dtype", "shape"])
def test_an_impossible_tensor_is_refused_by_key(change):
    with pytest.raises(ckpt.CorruptCheckpointError, match=r"layers\.0"):
        Manifest.from_bytes(resealed(lambda fields: fields["tensors"]["layers.0"].update(change)), "here")
