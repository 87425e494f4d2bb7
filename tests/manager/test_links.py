"""A run that is reached through symbolic links."""

import pytest
import torch

import ckpt
from ckpt import CheckpointManager


def saved(root, step):
    with CheckpointManager(torch.nn.Linear(2, 2), root=root) as manager:
        manager.save(step)
    return root


@pytest.mark.parametrize("link, root", [("link", "link"), ("link", "link/run"), ("run/step_00000004", "run")])
def test_a_broken_link_is_not_taken_for_a_new_run(tmp_path, link, root):
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(ckpt.CheckpointError, match="broken link"):
        CheckpointManager(torch.nn.Linear(2, 2), root=tmp_path / root).resume()


def test_a_root_that_is_pointed_at_another_run_leaves_that_run_alone(tmp_path):
    ours, theirs, latest = saved(tmp_path / "a", 1), saved(tmp_path / "b", 2), tmp_path / "latest"
    latest.symlink_to(ours)
    with CheckpointManager(torch.nn.Linear(2, 2), root=latest, keep_last=1) as manager:
        assert manager.resume() == 1
        latest.unlink()
        latest.symlink_to(theirs)
        with pytest.raises(ckpt.CheckpointError, match="now leads to"):
            manager.save(3)
    assert [folder.name for folder in theirs.glob("step_*")] == ["step_00000002"]


def test_the_parent_of_a_link_is_that_of_its_target(tmp_path):
    saved(tmp_path / "disk" / "run", 5)
    (tmp_path / "link").symlink_to(saved(tmp_path / "disk" / "other", 1))
    assert CheckpointManager(torch.nn.Linear(2, 2), root=tmp_path / "link" / ".." / "run").resume() == 5


def test_a_folder_of_links_is_read_only_on_request(tmp_path, monkeypatch):
    ckpt.save({"w": torch.ones(3)}, tmp_path / "real")
    (tmp_path / "links").mkdir()
    for file in (tmp_path / "real").iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    with pytest.raises(ckpt.CheckpointError, match="CKPT_FOLLOW_LINKS"):
        ckpt.read(tmp_path / "links")
    monkeypatch.setenv("CKPT_FOLLOW_LINKS", "1")
    assert ckpt.read(tmp_path / "links")["w"].tolist() == [1, 1, 1]
