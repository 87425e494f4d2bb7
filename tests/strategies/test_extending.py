"""The code in docs/extending.md, and the registries that it uses."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Shard

import ckpt
from ckpt.state.handler import HANDLERS
from ckpt.storage.registry import _FACTORIES
from ckpt.strategies import Checkpoint, SafetensorsSaveStrategy, register_backend, registry
from tests.support.disk import flip_bit
from tests.support.ranks import on_ranks
from tests.support.runs import stamped
from tests.support.states import assert_same, distributed, mesh_of, noise


@pytest.fixture(autouse=True)
def own_registry():
    handlers = mock.patch.object(HANDLERS, "_parts", HANDLERS.parts()[::-1])
    with mock.patch.dict(registry._BACKENDS), mock.patch.dict(_FACTORIES), handlers:
        yield


def run_the_page(until=None):
    page, names = (Path(__file__).parents[2] / "docs/extending.md").read_text(), {}
    page = page if until is None else page[: page.index(until)]
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    return names


def test_the_documented_store_holds_any_backend():
    page = run_the_page()
    assert_same(page["restored"], {"w": torch.arange(6), "step": 3})

    for backend in ("safetensors", "zarr", "zarr-small"):
        ckpt.save({"w": noise(5)}, f"dict://{backend}", backend=backend)
        target = {"w": torch.zeros(5)}
        ckpt.load(target, f"dict://{backend}")
        assert_same(target, {"w": noise(5)})


def test_the_documented_handler_and_store_keep_and_resume_a_run():
    buffer_class = run_the_page()["ReplayBuffer"]
    buffer, resumed = buffer_class(), buffer_class()
    with ckpt.CheckpointManager(stamped(1), root="dict://run", extra={"buffer": buffer}, keep_last=1) as manager:
        for step in (1, 2):
            buffer.rows = noise(5000 * step, 4)
            manager.save(step)

    with ckpt.CheckpointManager(stamped(0), root="dict://run", extra={"buffer": resumed}) as manager:
        assert (manager.resume(), manager.steps()) == (2, [2])
    assert_same(resumed.rows, buffer.rows)
    with pytest.raises(ckpt.CheckpointError, match=r"Missing.*'other'"):
        ckpt.load({"other": resumed}, "dict://run/step_00000002")


@pytest.mark.parametrize(("scheme", "factory"), [("a://", dict), ("file", dict), ("", dict), ("a", None)])
def test_a_bad_scheme_or_factory_is_refused(scheme, factory):
    with pytest.raises(ckpt.CheckpointError, match=r"scheme must|factory must"):
        ckpt.storage.register_storage(scheme, factory)


@on_ranks(2)
def test_the_documented_backend_overwrites_and_reshards(path):
    run_the_page(until="## A store")
    for seed in range(2):
        ckpt.save({"w": distributed(noise(5, 4, seed=seed), mesh_of())}, path, backend="raw")
    target = {"w": distributed(torch.zeros(5, 4), mesh_of(), Shard(1))}

    ckpt.load(target, path)

    assert_same(target, {"w": noise(5, 4, seed=1)})
    assert len(list(path.glob("*.raw"))) == 2


def test_the_documented_backend_notices_damage(path):
    run_the_page()
    ckpt.save({"w": noise(5)}, path, backend="raw")
    flip_bit(next(path.glob("*.raw")), 0)

    with pytest.raises(ckpt.CorruptCheckpointError, match=r"\.raw fails its checksum"):
        ckpt.read(path)


def test_a_name_that_is_taken_is_refused():
    with pytest.raises(ckpt.CheckpointError, match="already a backend 'zarr'"):
        register_backend("zarr", SafetensorsSaveStrategy, Checkpoint)


def test_a_backend_whose_checkpoints_would_have_no_reader_saves_nothing(path):
    register_backend("misnamed", run_the_page()["RawSave"], Checkpoint)
    del registry._BACKENDS["raw"]

    with pytest.raises(ckpt.CheckpointError, match="no reader"):
        ckpt.save({"w": noise(3)}, path, backend="misnamed")
    assert not path.exists()
