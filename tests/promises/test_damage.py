"""Whatever happens to a checkpoint's files, a load raises or gives the exact state, and `verify` finds the damage."""

import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckpt
from ckpt.core.box import Box
from ckpt.core.manifest import MANIFEST
from ckpt.strategies.registry import open_checkpoint
from ckpt.strategies.source import open_source
from ckpt.tools.verify import verify_checkpoint
from tests.support.ranks import run_ranks
from tests.support.states import assert_same, distributed, mesh_of, noise
from tests.support.stress import STRESS, dice_for, trials

FORMS = {
    "safetensors": {},
    "reuse_unchanged": {"reuse_unchanged": True},
    "zarr": {"backend": "zarr"},
    "zarr-zstd": {"backend": "zarr-zstd"},
    "torch_dist": {"backend": "torch_dist"},
}
STEP, OTHER_STEP = 3, 2

pytestmark = pytest.mark.filterwarnings("ignore:.extra.cursor. differed between the 2 ranks")


class Tokenizer:
    """Gives the checkpoint a file under `huggingface/`."""

    def save_pretrained(self, folder):
        (Path(folder) / "tokenizer.json").write_text('{"vocab": ["a", "b"]}')


def state_at(step):
    """Nearly all of it differs between steps, and nothing in size, so that only a checksum can tell them apart."""
    tied = noise(3, 2, seed=step).bfloat16()
    return {
        "rows": noise(5, 3, seed=step),
        "uneven": noise(7, seed=step + 10),
        "constant": noise(4, 4),
        "embed": tied,
        "head": tied,
        "step": step,
        "raw": np.arange(6, dtype=np.uint16) * step,
        "cursor": 100 * step,
    }


def save_runs(folder):
    mesh, rank = mesh_of(), dist.get_rank()
    for form, options in FORMS.items():
        extra = {}
        with ckpt.CheckpointManager(
            nn.Module(), None, None, Tokenizer(), root=folder / form, extra=extra, **options
        ) as m:
            for step in range(1, STEP + 1):
                extra.update(state_at(step))
                extra.update({key: distributed(extra[key], mesh) for key in ("rows", "constant")})
                start, stop = [(0, 2), (2, 7)][rank]
                extra["uneven"] = ckpt.ShardedTensor(
                    "extra.uneven", extra["uneven"][start:stop], torch.float32, (7,), Box((start,), (stop - start,))
                )
                extra["cursor"] = ckpt.PerRank(extra["cursor"] + rank)
                m.save(step)
                m.wait()


@pytest.fixture(scope="module")
def runs():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        run_ranks(2, save_runs, Path(folder))
        yield Path(folder)


class Victim:
    """A copy of a step, so that no file is shared with another step."""

    def __init__(self, run):
        self.folder, self.other = run / "copy", run / f"step_{OTHER_STEP:08d}"
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(run / f"step_{STEP:08d}", self.folder)
        self.files = files_in(self.folder)
        self.outcomes = Counter()
        assert (self.load(), self.verify()) == ("exact", "good")

    def load(self):
        target = state_at(0) | {"constant": torch.zeros(4, 4), "cursor": ckpt.PerRank(None)}
        try:
            ckpt.load({"extra": target}, self.folder, select="extra")
        except ckpt.CorruptCheckpointError:  # No other error lets a resume fall back on an earlier step.
            return "raised"
        assert_same(target | {"cursor": target["cursor"].value}, state_at(STEP))
        return "exact"

    def verify(self):
        """What `ckpt-inspect verify` does, less parsing its arguments, which would take most of the time."""
        source = open_source(self.folder)
        return verify_checkpoint(source.storage.url, lambda: open_checkpoint(source, None, False), False).data["state"]

    def suffer(self, name, content, what):
        """With this content in place of the file's, or with None no such file."""
        file = self.folder / name
        file.unlink() if content is None else file.write_bytes(content)
        try:
            self.outcomes[self.load()] += 1
            assert self.verify() == "damaged"
        except Exception as error:
            error.add_note(f"{name}: {what}")
            raise
        finally:
            file.write_bytes(self.files[name])

    def refuse_as_manifest(self, content):
        """Sound JSON of another kind may be another program's manifest, so it is refused, and not called damage."""
        (self.folder / MANIFEST).write_bytes(content)
        for call in (self.load, self.verify):
            with pytest.raises(ckpt.CheckpointError, match="not written by ckpt"):
                call()
        (self.folder / MANIFEST).write_bytes(self.files[MANIFEST])

    def report(self, trial):
        assert self.outcomes["raised"]
        if STRESS:
            print(
                f"\n{self.folder.parent.name}: {self.outcomes.total()} {trial} in {len(self.files)} files, all found "
                f"by verify; {self.outcomes['raised']} loads raised and {self.outcomes['exact']} were exact"
            )


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}


def without_attempt(name):
    return re.sub(r"-[0-9a-f]{12}", "", name)


@pytest.fixture(params=FORMS)
def victim(request, runs):
    return Victim(runs / request.param)


def test_a_flipped_byte_in_any_file_never_gives_wrong_state(victim):
    chance = dice_for("damage")
    names = list(victim.files)
    # Each file gets its share of half the flips, however small it is. The rest fall on all bytes alike.
    count = trials(2 * len(names), 2000)
    chosen = [names[turn % len(names)] for turn in range(count // 2)]
    chosen += chance.choices(names, [len(victim.files[name]) for name in names], k=count // 2)
    for name in chosen:
        content = bytearray(victim.files[name])
        position, mask = (
            chance.randrange(len(content)),
            chance.choice([1 << chance.randrange(8), chance.randrange(1, 256)]),
        )
        content[position] ^= mask
        victim.suffer(name, content, f"byte {position} xor {mask}")
    victim.report("flips")


def test_a_file_that_is_cut_or_deleted_never_gives_wrong_state(victim):
    chance = dice_for("damage")
    for name, content in victim.files.items():
        victim.suffer(name, None, "deleted")
        lengths = sorted({0, 1, len(content) - 1, *(chance.randrange(len(content)) for _ in range(12))})
        for length in trials([chance.choice(lengths)], lengths):
            victim.suffer(name, content[:length], f"cut to {length} bytes")
    victim.report("cuts and deletions")


def test_a_file_of_another_step_or_another_rank_never_gives_wrong_state(victim):
    others = files_in(victim.other)
    for name, content in victim.files.items():
        counterparts = {n: data for n, data in others.items() if without_attempt(n) == without_attempt(name)}
        siblings = {f"this step's {n}": data for n, data in victim.files.items()}
        for source, replacement in trials(counterparts, others | siblings).items():
            if name == MANIFEST and source.endswith(".json") and not source.endswith(MANIFEST):
                victim.refuse_as_manifest(replacement)
            elif replacement != content:
                victim.suffer(name, replacement, f"replaced by {source}")
    victim.report("swaps")
