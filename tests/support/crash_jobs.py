"""The jobs that the crash trials stop, and what must hold of the run wherever they were stopped."""

import contextlib
import functools
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

import ckpt
from ckpt.storage import open_storage
from ckpt.strategies.folder import read_manifest
from ckpt.tools.runs import collect_garbage
from tests.support.states import assert_same, noise
from tests.support.stops import later, stopping

BACKENDS = ("safetensors", "zarr", "torch_dist")
OLD, NEW, NEXT = 1, 2, 3  # Versions of the weights.


class Tokenizer:
    def save_pretrained(self, folder):
        Path(folder, "tokenizer.json").write_text("{}")


@dataclass
class Crash:
    """A save. Unless a subclass says otherwise, the run holds step 1, and the job saves step 2."""

    root: str
    local: Path
    settings: dict
    width: int = 4
    reported: set = field(default_factory=set)
    """The kinds of event that the job has told its user of."""

    old, new = (1, OLD), (2, NEW)

    def prepare(self):
        self.save(*self.old)

    def run(self):
        self.save(*self.new, on_event=lambda event: self.reported.add(event.kind))

    def check(self):
        """Resume, save again, and leave no file behind."""
        # A dead job's claim holds up the next save for a minute. Its markers are still fresh after that.
        with later(61, self.root, self.local):
            step, version = self.resume("save", **self.settings)
            following = self.following(step)
            self.save(following, NEXT)
            assert self.held(following) == NEXT
        with later(601, self.root, self.local):
            for root in filter(lambda root: open_storage(root).walk(), (self.root, self.local)):
                collect_garbage(open_storage(root), delete=True)
                self.check_tidy(open_storage(root))
        assert self.held(following) == NEXT
        return step, version

    def following(self, step):
        return step + 1

    def resume(self, event, **settings):
        model = self.model(0)
        with self.manager(model, **settings) as manager:
            step, listed = manager.resume(), manager.steps()
        found = step, self.version_of(model.state_dict())
        assert found in ([self.new] if event in self.reported else [self.old, self.new])
        self.check_listed(listed)
        return found

    def check_listed(self, steps):
        assert self.old[0] in (0, *steps) or "keep_last" in self.settings
        for step in steps:
            assert (step, self.held(step)) in (self.old, self.new)

    def check_tidy(self, root):
        """Judged by the names of the files, and not by ckpt's own idea of a leftover."""
        for name in set(root.folders()) - {"history"}:
            if not (files := root.child(name).walk()):
                continue
            assert "manifest.json" in files, f"{name} is left with {list(files)}"
            manifest = root.child(name).get("manifest.json").decode()
            assert root.child(name).get("huggingface/tokenizer.json") == b"{}"
            for file in files.keys() - {"manifest.json"}:
                assert f'"{file.partition("/")[0]}' in manifest and not file.endswith("tmp"), f"{name}/{file} is left"

    def weights(self, version):
        return {"frozen": noise(self.width, 4), "trained": noise(2, 3, seed=version)}

    def model(self, version):
        weights = self.weights(version).items()
        return nn.ParameterDict({name: nn.Parameter(value, name == "trained") for name, value in weights})

    def version_of(self, weights):
        version = next((v for v in (OLD, NEW, NEXT) if torch.equal(weights["trained"], self.weights(v)["trained"])), 0)
        assert_same(dict(sorted(weights.items())), self.weights(version))
        return version

    def held(self, step):
        return self.version_of(ckpt.read(self.folder(step).url, select="model")["model"])

    def folder(self, step):
        return open_storage(self.root).child(f"step_{step:08d}")

    @contextlib.contextmanager
    def manager(self, model, **settings):
        with warnings.catch_warnings():
            warnings.simplefilter("error", ckpt.CheckpointWarning)  # A crash must not pass for damage.
            with ckpt.CheckpointManager(model, None, None, Tokenizer(), root=self.root, **settings) as manager:
                yield manager

    def save(self, step, version, **settings):
        model = self.model(0)
        with self.manager(model, **self.settings | settings) as manager:
            if self.settings.get("reuse_unchanged") or step in manager.steps():
                manager.resume()
            model.load_state_dict(self.weights(version))
            manager.save(step)


class FirstSave(Crash):
    old = 0, 0

    def prepare(self):
        pass

    def following(self, step):
        return max(step + 1, self.new[0])


class Overwrite(Crash):
    new = 1, NEW

    def following(self, step):
        return step


class OverwriteOfDamage(Crash):
    """The one overwrite that backends with fixed names allow."""

    def prepare(self):
        super().prepare()
        self.save(2, OLD)
        self.folder(2).delete([file.name for file in read_manifest(self.folder(2)).files if file.has_values])

    @contextlib.contextmanager
    def manager(self, model, **settings):
        with super().manager(model, **settings) as manager:
            warnings.filterwarnings("ignore", "Step 2 is damaged")
            yield manager


@dataclass
class Upload(Crash):
    def __post_init__(self):
        self.settings = self.settings | {"local_dir": self.local}

    def check(self):
        self.resume("upload")  # On a new node, which has only what was uploaded.
        return super().check()

    def check_listed(self, steps):
        """The job that resumes uploads the newest step, and may retire those that it has listed."""
        assert (steps[-1], self.held(steps[-1])) in (self.old, self.new)


class UploadAgain(Upload, Overwrite):
    pass


class Collection(Crash):
    """A gc of a step that was never committed."""

    new = Crash.old

    def prepare(self):
        super().prepare()
        with stopping(lambda operations: "step_00000002/manifest.json" in operations[-1]):
            self.save(2, NEW)

    def run(self):
        with later(601, self.root):
            collect_garbage(open_storage(self.root), delete=True)


def _cases():
    reuse, keep = {"reuse_unchanged": True}, {"keep_last": 1}
    for backend in BACKENDS:
        settings = {"backend": backend}
        yield f"first save-{backend}", FirstSave, settings
        yield f"save and retention-{backend}", Crash, settings | keep
        yield f"overwrite of damage-{backend}", OverwriteOfDamage, settings
        yield f"gc-{backend}", Collection, settings
    yield "save and retention-reuse", Crash, keep | reuse
    yield "overwrite-safetensors", Overwrite, {}
    yield "overwrite-reuse", Overwrite, reuse
    yield "upload-safetensors", Upload, keep
    yield "upload-reuse", Upload, keep | reuse
    yield "upload of an overwrite-safetensors", UploadAgain, {}


CRASHES = {name: functools.partial(kind, settings=settings) for name, kind, settings in _cases()}
