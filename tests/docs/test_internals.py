"""The code of the pages on GPUs and strategies runs as written, and the pages for contributors agree with the tree."""

import re

import pytest
import torch

import ckpt
from tests.docs.given import Given, runs
from tests.support.pages import ROOT
from tests.support.states import assert_same, noise

FOR_CONTRIBUTORS = ["docs/architecture.md", "CONTRIBUTING.md"]


@runs("docs/gpus.md")
def test_gpus(page):
    trained, as_saved, loaded = Given(steps=2), Given(steps=2), Given(seed=1)
    page.run("async_save", **trained.names)
    ckpt.load({"model": loaded.model, "optimizer": loaded.optimizer}, "runs/a/latest")
    assert trained.steps == 3
    assert_same(loaded.contents, as_saved.contents)

    ckpt.save({"queue": ckpt.PerRank(noise(5, 3))}, "runs/a/queue")
    assert_same(page.run("PerRank", ckpt=ckpt, torch=torch, device="cpu")["queue"], noise(5, 3))


@runs("docs/strategies.md")
def test_strategies(page):
    saved = Given(steps=2)
    names = page.run("FilePerShardSave", **page.run("FullyParallelSaveStrategyWrapper", **saved.names))

    for path, strategy in (("runs/a/final", None), ("runs/a/own", names["FilePerShardLoad"]())):
        loaded = Given(seed=1)
        ckpt.load({"model": loaded.model, "optimizer": loaded.optimizer}, path, strategy=strategy)
        assert_same(loaded.contents, saved.contents)


@pytest.mark.parametrize("name", FOR_CONTRIBUTORS)
def test_the_paths_and_make_targets_that_a_page_names_exist(name):
    text = (ROOT / name).read_text()
    paths = re.findall(r"`((?:\w+|\.ci)/[\w./]*)`", text)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)

    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)


def test_the_architecture_names_every_folder_of_interop():
    text = (ROOT / "docs/architecture.md").read_text()
    folders = [file.parent.name for file in (ROOT / "ckpt/interop").glob("*/__init__.py")]

    assert [name for name in folders if f"`{name}`" not in text and f"`ckpt/interop/{name}/`" not in text] == []
