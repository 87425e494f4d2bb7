"""docs/format.md is enough to write a reader from. This one follows that page, and uses nothing of ckpt's."""

import json
import math
from collections import Counter

import numpy as np
import safetensors
import torch
from xxhash import xxh3_64

import ckpt
from tests.fixtures import version_2
from tests.fixtures.version_1 import SAFETENSORS, varied_state
from tests.support.states import MIB, assert_same, bits, noise

ITEM_BYTES = {"bool": 1, "float8_e4m3fn": 1, "bfloat16": 2, "float32": 4, "int64": 8, "complex128": 16}


def block_sizes(shape, nbytes, limit):
    if nbytes <= limit:
        return [nbytes]
    d = next(d for d in range(len(shape)) if nbytes // math.prod(shape[: d + 1]) <= limit)
    one = nbytes // math.prod(shape[: d + 1])
    run = limit // one
    return [min(run, shape[d] - start) * one for start in range(0, shape[d], run)] * math.prod(shape[:d])


def data_file(folder, entry, limit):
    """The bytes of each of its tensors, verified."""
    data = (folder / entry["name"]).read_bytes()
    assert len(data) == entry["size"]
    assert xxh3_64(data[: entry["head"]] + data[len(data) - entry["tail"] :]).hexdigest() == entry["checksum"]
    tensors = dict(safetensors.deserialize(data))
    checksums, digests = tensors.pop("checksums"), b""
    for name in filter(tensors.__contains__, json.loads(data[8 : entry["head"]])):
        rest = memoryview(tensors[name]["data"])
        for size in block_sizes(tensors[name]["shape"], len(rest), limit):
            digests, rest = digests + xxh3_64(rest[:size]).digest(), rest[size:]
    assert digests == checksums["data"]
    return {name: bytes(tensor["data"]) for name, tensor in tensors.items()}


def decode(tree, raw):
    if isinstance(tree, list):
        return [decode(item, raw) for item in tree]
    if not isinstance(tree, dict):
        return tree
    [(tag, payload)] = tree.items()
    if tag == "dict":
        return {key: decode(item, raw) for key, item in payload.items()}
    return {
        "int": lambda digits: int(digits, 16),
        "raw": lambda span: raw[span[0] : span[0] + span[1]],
        "ndarray": lambda parts: np.frombuffer(parts[2], parts[0]).reshape(parts[1]),
        "float": float,
        "pairs": dict,
        "bytes": bytes,
        "tuple": tuple,
        "set": set,
        "Counter": Counter,
    }[tag](decode(payload, raw))


def read(folder, as_rank=0):
    """By key: each tensor as (dtype, shape, bytes), and each value."""
    text = (folder / "manifest.json").read_bytes()
    assert text[:27] == b'{"xxh3":"%s",' % xxh3_64(text[27:]).hexdigest().encode()
    manifest, stored, values, state = json.loads(text), {}, {}, {}
    assert manifest["format"] == "ckpt"
    assert manifest["version"] == (2 if any("value_bytes" in entry for entry in manifest["files"]) else 1)
    for entry in manifest["files"]:
        tensors = data_file(folder, entry, manifest.get("block_bytes", 4194304))
        if entry["role"] == "tensors":
            stored.setdefault(entry["rank"], {}).update(tensors)
        if entry["role"] == "values" or "value_bytes" in entry:
            values[entry["rank"]] = tensors
        if "value_bytes" in entry:
            before_tail = (folder / entry["name"]).read_bytes()[: -entry["tail"]][-entry["value_bytes"] :]
            blobs = [data for name, data in tensors.items() if name.startswith(("value:", "file:"))]
            assert sum(map(len, blobs)) == len(before_tail) and all(data in before_tail for data in blobs)
    for key, tensor in manifest["tensors"].items():
        whole = np.zeros([*tensor["shape"], ITEM_BYTES[tensor["dtype"]]], np.uint8)
        for rank, first, shape, length, rank_step, offset_step in manifest["placements"][tensor.get("placement", 0)]:
            for i in range(length):
                offset = [start + i * step for start, step in zip(first, offset_step, strict=True)]
                shard = stored[rank + i * rank_step][f"{tensor.get('tied_to', key)}@{','.join(map(str, offset))}"]
                box = tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))
                whole[box] = np.frombuffer(shard, np.uint8).reshape(*shape, -1)
        state[key] = (tensor["dtype"], tensor["shape"], whole.tobytes())
    for key, value in manifest.get("values", {}).items():
        tree, raw = value.get("tree"), b""
        if "ranks" in value:
            holders = [rank for span in value["ranks"] for rank in range(*span)]
            line, _, raw = values[as_rank if as_rank in holders else holders[0]][f"value:{key}"].partition(b"\n")
            tree = json.loads(line)
        state[key] = decode(tree, raw)
    return state


def described(tensor):
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), bits(tensor)


def test_it_reads_a_checkpoint_of_format_1():
    expected = varied_state() | {"cursor": 101}
    for name in ("model", "odd", "by_id"):
        inner = expected.pop(name)
        expected |= {f"{name}.{key}": inner[key] for key in (inner if isinstance(inner, dict) else range(len(inner)))}
    expected |= {key: described(value) for key, value in expected.items() if isinstance(value, torch.Tensor)}

    assert_same(read(SAFETENSORS, as_rank=1), expected)


def test_it_reads_a_checkpoint_of_format_2():
    for rank in range(3):
        expected = version_2.small_state(rank)
        assert read(version_2.SAFETENSORS, as_rank=rank) == expected | {"rows": described(expected["rows"])}


def test_it_reads_what_is_written_today_with_tensors_of_several_blocks(path):
    state = {"rows": noise(5, MIB // 4), "long rows": noise(2, MIB + 7), "small": noise(3)}
    values = {"long": bytes(range(256)) * (20 << 10), "short": b"ab"}
    ckpt.save(state | values, path)

    assert read(path) == {key: described(tensor) for key, tensor in state.items()} | values
