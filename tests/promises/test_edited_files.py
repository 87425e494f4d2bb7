"""Files that people edit, folders that they leave things in, and the names that they give them."""

import json
import os
import secrets
import shutil
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn

import ckpt
from ckpt.storage import open_storage
from ckpt.tools.main import main
from tests.support.runs import folder_of
from tests.support.states import assert_same, noise
from tests.support.stress import trials

BACKENDS = ("safetensors", "zarr", "zarr-zstd", "torch_dist")
INDEX = "model.safetensors.index.json"
CONFIG = {"model_type": "custom", "name": "modèle 模型", "rms_norm_eps": 1e-06, "dtype": "float32"}
SPELLINGS = {
    "BOM": lambda value: json.dumps(value, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "CRLF": lambda value: (json.dumps(value, indent=2) + "\n").replace("\n", "\r\n").encode(),
    "UTF-16": lambda value: json.dumps(value, indent=2, ensure_ascii=False).encode("utf-16"),
    "one line": lambda value: json.dumps(value, separators=(",", ":")).encode(),
    "tabs and blank lines": lambda value: b"\n\n" + json.dumps(value, indent="\t", sort_keys=True).encode() + b" \n\n",
}
ODD_NAMES = ("my run", "lr+wd", "[v2]", "(1) {a,b}", "größe 模型", "50%20off", "a#b&c=d")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_config_and_an_index_mean_the_same_however_they_are_spelt(tmp_path, spelling):
    source, weights = tmp_path / "source", {"a.weight": noise(2, 3), "é.weight": noise(4, seed=1)}
    files = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate(weights, 1)}
    source.mkdir()
    for name, file in files.items():
        safetensors.torch.save_file({name: weights[name]}, source / file)
    (source / INDEX).write_bytes(SPELLINGS[spelling]({"metadata": {}, "weight_map": files}))
    (source / "config.json").write_bytes(SPELLINGS[spelling](CONFIG))
    ckpt.save({"model": weights}, tmp_path / "bare")

    assert_same(ckpt.read(source), {"model": weights})
    assert main(["convert", source, tmp_path / "converted"]) == 0
    for number, (path, *options) in enumerate(
        [[source], [tmp_path / "converted"], [tmp_path / "bare", "--hf-config", source / "config.json"]]
    ):
        output = tmp_path / f"export-{number}"
        assert main(["export", path, output, *options]) == 0
        assert json.loads((output / "config.json").read_text("utf-8")) == CONFIG
        assert_same(safetensors.torch.load_file(output / "model.safetensors"), weights)


class StampedRun:
    """A model whose weights say which step it is at."""

    def __init__(self, root, **options):
        self.model = nn.Linear(3, 2, bias=False)
        self.manager = ckpt.CheckpointManager(self.model, root=root, handle_signals=False, **options)

    def save(self, *steps):
        with self.manager:
            for step in steps:
                self.model.weight.data.copy_(noise(2, 3, seed=step))
                self.manager.save(step)

    def resume(self):
        with self.manager:
            step = self.manager.resume()
        assert_same(self.model.weight.data, noise(2, 3, seed=step))
        return step


def contents(*paths):
    return {file: file.read_bytes() for path in paths for file in (path, *path.rglob("*")) if file.is_file()}


@pytest.mark.parametrize("backend", BACKENDS)
def test_stray_files_in_a_run_change_nothing_and_stay(tmp_path, backend):
    StampedRun(tmp_path, backend=backend).save(1, 2)
    for folder in [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]:
        (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (folder_of(tmp_path, 2) / "._manifest.json").write_bytes(b"\0\5\x16\7")
    strays = [tmp_path / name for name in ("step_00000009.tar", "step_00000008", "notes.txt", "._step_00000002")]
    for file in strays:
        file.write_text("mine")
    for name in ("step_00000001 copy", "step_00000001.bak", "step_00000007 (1)", "step_7", "best"):
        strays.append(shutil.copytree(folder_of(tmp_path, 1), tmp_path / name))
    (tmp_path / "latest").symlink_to("step_00000001")
    (tmp_path / "dangling").symlink_to("nowhere")
    before = contents(*strays, tmp_path / ".DS_Store")

    with warnings.catch_warnings(action="error", category=ckpt.CheckpointWarning):
        assert StampedRun(tmp_path).resume() == 2
    assert main(["verify", tmp_path]) == 0
    assert_same(ckpt.read(tmp_path / "latest", select="model")["model"]["weight"], noise(2, 3, seed=1))
    job = StampedRun(tmp_path, backend=backend, keep_last=1)
    job.save(3, 4)
    assert main(["gc", tmp_path, "--delete"]) == 0

    assert job.manager.steps() == [4]
    assert StampedRun(tmp_path).resume() == 4
    assert (main(["list", tmp_path]), main(["verify", tmp_path])) == (0, 0)
    assert contents(*strays, tmp_path / ".DS_Store") == before
    assert os.readlink(tmp_path / "latest") == "step_00000001"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_copy_with_a_steps_name_is_neither_resumed_nor_deleted(tmp_path, backend, capsys):
    StampedRun(tmp_path, backend=backend).save(10, 20)
    copies = [shutil.copytree(folder_of(tmp_path, 10), folder_of(tmp_path, number)) for number in (5, 30, 99)]
    before = contents(*copies)

    with pytest.warns(ckpt.CheckpointWarning, match="Rename it"):
        assert StampedRun(tmp_path).resume() == 20
    with pytest.raises(ckpt.CheckpointError, match="Rename it"):
        StampedRun(tmp_path, backend=backend, keep_last=1).save(30)
    job = StampedRun(tmp_path, backend=backend, keep_last=1)
    job.save(40, 100)
    assert main(["gc", tmp_path, "--delete"]) == 0

    assert job.manager.steps() == [100]
    assert contents(*copies) == before
    for command in ("list", "verify"):
        capsys.readouterr()
        assert main([command, tmp_path, "--json"]) == 1
        assert capsys.readouterr().out.count("Rename it") == len(copies)


@pytest.mark.parametrize("tier", ["root", "local"])
def test_neither_of_two_tiers_replaces_a_copy_with_a_steps_name(tmp_path, tier):
    StampedRun(tmp_path / "root", local_dir=tmp_path / "local").save(1)
    copy = shutil.copytree(folder_of(tmp_path / tier, 1), folder_of(tmp_path / tier, 2))
    before = contents(copy)

    with pytest.warns(ckpt.CheckpointWarning, match="Rename it"):
        assert StampedRun(tmp_path / "root", local_dir=tmp_path / "local").resume() == 1
    with pytest.raises(ckpt.CheckpointError, match="Rename it"):
        StampedRun(tmp_path / "root", local_dir=tmp_path / "local").save(2)

    assert contents(copy) == before


def test_a_renamed_step_is_good_again_under_the_name_that_the_error_gives(tmp_path):
    StampedRun(tmp_path).save(1)
    folder_of(tmp_path, 1).rename(folder_of(tmp_path, 2))

    with pytest.raises(ckpt.CheckpointError, match="Rename it to step_00000001"):
        StampedRun(tmp_path).resume()
    folder_of(tmp_path, 2).rename(folder_of(tmp_path, 1))

    assert StampedRun(tmp_path).resume() == 1


@pytest.fixture(params=["disk", "file", "memory", "s3"])
def store(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3_url")
    return {"disk": str(tmp_path), "file": f"file://{tmp_path}", "memory": f"memory://{secrets.token_hex(6)}"}[
        request.param
    ]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_run_works_under_any_name_on_every_store(store, backend):
    together = " ".join(ODD_NAMES)
    names = trials([together], [together, *ODD_NAMES])
    for name in names:
        root = f"{store}/{name}"
        job = StampedRun(root, backend=backend, keep_last=1)
        job.save(1, 2)

        assert StampedRun(root).resume() == 2
        assert open_storage(root).folders() == ["history", "step_00000002"]
        assert (main(["verify", root]), main(["gc", root, "--delete"])) == (0, 0)
        assert main(["convert", f"{root}/step_00000002", f"{root}/{name}", "--backend", backend]) == 0
        assert torch.equal(ckpt.read(f"{root}/{name}", select="model")["model"]["weight"], noise(2, 3, seed=2))
    assert open_storage(store).folders() == sorted(names)
