"""Harnesses for the files of a run and of published weights, and for what ranks send each other of them."""

import contextlib
import json
import zlib
from unittest import mock

import torch

import ckpt
from ckpt.core.box import Box
from ckpt.core.manifest import Manifest, checksum
from ckpt.manager.history import History
from ckpt.manager.steps import IDENTITY, RunFolder
from ckpt.manager.tiers import cluster, peers
from ckpt.storage import open_storage
from ckpt.strategies.delta.load import DeltaCheckpoint
from ckpt.strategies.folder import damage_note, read_manifest
from ckpt.strategies.paged_manifest import PagedManifest, split
from ckpt.strategies.registry import open_checkpoint
from tests.promises.fuzz.forgery import entries_of, manifest_of, replace_entries, seal, sealed
from tests.promises.fuzz.reading import read_all, reading


def _run(folder):
    """Steps 1 and 3 are on the chain, and a rollback has abandoned step 2. Returns the folder of step 3."""
    with ckpt.CheckpointManager(torch.nn.Linear(2, 2), root=folder, handle_signals=False) as manager:
        manager.save(1)
        manager.save(2)
        manager.rollback(1)
        manager.save(3, metrics={"loss": 1.0})
    return folder / "step_00000003"


@mock.patch("time.sleep", lambda seconds: None)  # A damaged record gets half a second, in case it is being written.
def _list_and_score(folder):
    before = {*folder.glob("history/*")}
    try:
        for step in (run := ckpt.Run(folder)).steps()[-1:]:
            run.set_metrics(step, {"score": 1.0})
            assert step in run.steps()
    finally:
        for record in {*folder.glob("history/*")} - before:
            record.unlink()


def history_record(folder):
    manifest = read_manifest(open_storage(_run(folder)))
    history = RunFolder(open_storage(folder)).history()
    for record in folder.glob("history/*"):
        record.unlink()
    (folder / "history" / f"manifest-{manifest.attempt}.json").write_bytes(manifest.to_bytes())
    history = history.changed(
        branch=history.bases[history.generation],
        dropped=frozenset("a"),
        retiring={0: "b"},
        writing=frozenset([4]),
        contested=frozenset([3]),
        guarded={3: manifest.attempt},
        pins={3: manifest.save_id},
        late_metrics={3: (manifest.save_id, {"a": 0.5})},
        known_metrics={1: {"loss": 2.0}},
    )
    write = (folder / "history" / "0000000001.json").write_bytes
    return reading(folder, history.model_dump_json().encode(), lambda data: write(sealed(data)), _list_and_score)


def lineage(folder):
    """In a run that was copied without its history, which the manifests of its steps then give."""
    fields = manifest_of(step := _run(folder))
    for record in folder.glob("history/*"):
        record.unlink()
    start = json.dumps({name: fields.pop(name) for name in ("lineage", "step", "metrics", "attempt")}).encode()
    rest = json.dumps(fields).encode()
    return reading(folder, start, lambda data: seal(step, data[:-1] + b"," + rest[1:]), _list_and_score)


def note_of_damage(folder):
    note = (step := _run(folder)) / damage_note(read_manifest(open_storage(step)))

    def run(data):
        note.write_bytes(data)
        assert RunFolder(open_storage(folder)).inspect(3, History()).state == "damaged"

    return b'{"problem": "It fails its checksum."}', run


def node_identity(folder):
    def read(folder):
        cluster._identity(open_storage(folder), open_storage(folder / "root"))

    read(folder)
    return reading(folder, (folder / IDENTITY).read_bytes(), (folder / IDENTITY).write_bytes, read)


def manifest_pages(folder):
    """The other ranks of a large job must find in their pages all that rank 0 has found in the manifest."""

    class Board(dict):
        def get(self, names):
            return [self[name] for name in names]

    def run(data):
        whole = Manifest.from_bytes(sealed(data), "a manifest")
        summary, pages = split(whole)
        paged = PagedManifest.of(summary, Board(pages), open_storage(folder))
        for rank in {file.rank for file in whole.files}:
            assert paged.files_by_rank([rank])[rank] == whole.files_by_rank([rank])[rank]
        assert paged.to_bytes() == whole.to_bytes()

    file = {"role": "values", "size": 9, "head": 8, "tail": 1, "checksum": "0"}
    start = {
        "backend": "safetensors",
        "attempt": "a",
        "world_size": 20,
        "files": [file | {"name": f"rank{rank}", "rank": rank} for rank in (19, 0, 8)],
        "values": {"own": {"path": ["own"], "ranks": [[0, 1], [8, 9], [16, 20]], "per_rank": True}},
    }
    return json.dumps(start).encode(), run


def peer_copy(folder):
    """A file that arrives from another node is stored as it was written, or not at all."""
    ckpt.save({"w": torch.arange(40.0), "raw": b"xy"}, folder / "sender")
    manifest, receiver = read_manifest(sender := open_storage(folder / "sender")), folder / "receiver"
    file, *_ = manifest.files
    whole, index_bytes = sender.get(file.name), file.head + file.tail

    def run(data):
        sent = memoryview(data.ljust(file.size)[: file.size])  # The manifest fixes the size of each message.
        try:
            with contextlib.closing(peers._store(open_storage(receiver), [file], manifest.block_bytes)) as sink:
                for message in (None, sent[:index_bytes], sent[index_bytes:]):
                    sink.send(message)
        finally:
            for stored in receiver.glob("*"):
                assert stored.read_bytes() == whole
                stored.unlink()

    return b"".join(map(bytes, peers._read(sender, [file]))), run


def _weights(version):
    sparse = torch.arange(600.0).bfloat16()
    sparse[:: 90 + version] += 64
    return {"sparse": sparse, "dense": torch.arange(6.0) + version, "frozen": torch.arange(4)}


def _published(folder):
    """Returns the folder of version 2, which has a patch, and the entries of its file."""
    publisher = ckpt.WeightPublisher(weights := _weights(1), folder)
    publisher.publish()
    for name, tensor in _weights(2).items():
        weights[name].copy_(tensor)
    publisher.publish()
    return folder / "step_00000002", entries_of(folder / "step_00000002")


def _follow(version):
    """Yields what a follower gets that has the version before, and then one that has nothing."""
    opened = open_checkpoint(open_storage(version))
    for ledger in ({}, None):
        held = _weights(1)
        shards = [ckpt.ShardedTensor(f"model.{n}", t, t.dtype, t.shape, Box.whole(t.shape)) for n, t in held.items()]
        DeltaCheckpoint(opened.storage, opened.manifest, ledger).read(shards)
        yield held


def delta_index(folder):
    version, entries = _published(folder)

    def run(data):
        replace_entries(version, entries | {"index@0": zlib.compress(data)})
        list(_follow(version))
        read_all(version)

    return zlib.decompress(entries["index@0"]), run


def delta_patch(folder):
    """The input is the patch before its compression. The index still has the checksum of the right result."""
    version, entries = _published(folder)
    index, good = json.loads(zlib.decompress(entries["index@0"])), entries["patches@0"]
    *_, place = index["model.sparse@0"]

    def run(data):
        patch = data[:4] + zlib.compress(data[4:], wbits=-zlib.MAX_WBITS)
        place[1:] = len(patch), checksum(patch)
        replace_entries(version, entries | {"patches@0": patch, "index@0": zlib.compress(json.dumps(index).encode())})
        for held in _follow(version):
            torch.testing.assert_close(held, _weights(2), rtol=0, atol=0)

    return good[:4] + zlib.decompress(good[4:], -zlib.MAX_WBITS), run


HARNESSES = {
    **{f.__name__: f for f in (history_record, lineage, note_of_damage, node_identity)},
    **{f.__name__: f for f in (manifest_pages, peer_copy, delta_index, delta_patch)},
}
