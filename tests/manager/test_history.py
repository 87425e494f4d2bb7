"""Ownership, going back, and starting from another run."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import ckpt
from ckpt import CheckpointManager
from ckpt.tools.main import main
from tests.support.disk import before, disk_full, full, names, watching
from tests.support.ranks import on_ranks
from tests.support.runs import files_under, folder_of, resumed, save_steps, stamp_of, stamped, train_to

FIXTURES = Path(__file__).parents[1] / "fixtures"


def listing(root, capsys):
    capsys.readouterr()
    main([root, "--json"])
    return json.loads(capsys.readouterr().out)


def states(root, capsys):
    return {step["step"]: step["state"] for step in listing(root, capsys)["steps"]}


@pytest.mark.parametrize("local", [False, True])
@on_ranks(2)
def test_an_old_job_is_superseded_on_all_ranks_and_changes_nothing(path, tmp_path, local):
    def manager(name, model):
        local_dir = tmp_path / f"{name}{dist.get_rank()}" if local else None
        return CheckpointManager(model, root=path, local_dir=local_dir, keep_last=1)

    old = manager("old", stamped(1))
    old.save(1)
    old.wait()
    with manager("new", model := stamped(0)) as new:
        new.resume()
        nn.init.constant_(model.weight, 2)
        new.save(2)
    dist.barrier()
    stored = files_under(path)

    with pytest.raises(ckpt.Superseded, match="newer job"), old:
        old.save(3)

    assert files_under(path) == stored


def test_a_job_that_resumed_before_its_replacement_began_cannot_take_the_run_back(path):
    train_to(path, 2)
    late = CheckpointManager(stamped(0), root=path)
    late.resume()
    train_to(path, 4)

    with pytest.raises(ckpt.Superseded):
        late.step()
    assert late.resume() == 4  # As the error advises.
    late.save(5), late.close()
    assert ckpt.Run(path).steps() == [1, 2, 3, 4, 5]


def test_a_job_that_only_resumes_writes_nothing_and_fences_nobody(path):
    with CheckpointManager(stamped(1), root=path) as trainer:
        trainer.save(1), trainer.wait()
        with before("put", disk_full), before("create", disk_full), before("delete", disk_full):
            assert resumed(path) == (1, 1)
        trainer.save(2)

    assert trainer.steps() == [1, 2]


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("by", ["manager", "command"])
def test_a_rollback_holds_although_nothing_is_saved_after_it(path, tmp_path, capsys, by, local):
    options = {"local_dir": tmp_path / "local"} if local else {}
    train_to(path, 5, keep_every=1, **options)  # A slow upload passes over steps that need not be kept.
    if by == "command":
        assert main(["rollback", path, "2"]) == 0
    else:
        with CheckpointManager(model := stamped(0), root=path, **options) as manager:
            assert (manager.rollback(2), stamp_of(model), manager.steps()) == (2, 2, [1, 2])

    assert resumed(path, **options) == resumed(path) == (2, 2)
    train_to(path, 3, offset=100, keep_last=1, **options)
    assert resumed(path, **options) == (3, 103)
    assert states(path, capsys) == {3: "committed", 4: "abandoned", 5: "abandoned"}

    ckpt.Run(path).pin(5)
    assert main(["gc", path]) == 0 and len(names(path)) == 3
    assert main(["gc", path, "--delete"]) == 0
    assert states(path, capsys) == {3: "committed", 5: "abandoned"}
    assert main(["rollback", path, "5"]) == 0
    assert resumed(path, **options) == (5, 5)


@pytest.mark.parametrize("backend", ["safetensors", "zarr", "torch_dist"])
def test_a_rollback_in_mid_loop_counts_on_from_there_and_saves_the_numbers_again(path, backend):
    with CheckpointManager(model := stamped(0), root=path, every=1, backend=backend) as manager:
        for stamp in (1, 2, 3, None, 12, 13):
            if stamp is None:
                manager.rollback(1)
                continue
            nn.init.constant_(model.weight, stamp)
            manager.step()

    assert resumed(path) == (3, 13)
    assert json.loads((folder_of(path, 3) / "manifest.json").read_text())["backend"] == backend


def test_a_rollback_to_a_step_that_is_not_there_changes_nothing(path):
    train_to(path, 2)
    with pytest.raises(ckpt.CheckpointError, match="no step 7"):
        CheckpointManager(stamped(0), root=path).rollback(7)
    assert main(["rollback", path, "7"]) == 2
    assert resumed(path) == (2, 2)


def test_a_copy_of_the_steps_alone_keeps_their_chain(path, tmp_path):
    train_to(path, 5)
    main(["rollback", path, "2"])
    train_to(path, 3, offset=100)
    shutil.copytree(path, tmp_path / "copy", ignore=shutil.ignore_patterns("history"))

    assert resumed(tmp_path / "copy") == (3, 103)


@pytest.mark.parametrize("resumes_first", [False, True])
def test_loading_a_step_of_the_run_moves_the_count_there(path, resumes_first):
    train_to(path, 6, every=2)
    with CheckpointManager(model := stamped(0), root=path, every=2) as manager:
        if resumes_first:
            manager.resume()
        manager.load_checkpoint(folder_of(path, 2))
        assert resumed(path) == (6, 6)
        for stamp in (103, 104):
            nn.init.constant_(model.weight, stamp)
            manager.step()

    assert (resumed(path), manager.steps()) == ((4, 104), [2, 4])


def test_no_save_stores_a_state_under_an_earlier_number_or_over_a_run_that_was_never_resumed(path, tmp_path):
    train_to(path, 4, every=2)
    train_to(tmp_path / "other", 1)
    stored = files_under(path)

    with CheckpointManager(stamped(0), root=path, every=1) as manager:
        for step in (2, 4):
            with pytest.raises(ckpt.CheckpointError, match="would overwrite"):
                manager.save(step)
        with pytest.raises(ckpt.CheckpointError, match=r"Call resume\(\)"):
            manager.step()
        manager.resume()
        with pytest.raises(ckpt.CheckpointError, match="cannot be saved as step 3"):
            manager.save(3)
        manager.load_checkpoint(folder_of(tmp_path / "other", 1))
        with pytest.raises(ckpt.CheckpointError, match="misnumbered"):
            manager.step()

    assert files_under(path) == stored


@pytest.mark.parametrize(
    ("source", "select", "expected"), [("", None, (3, 3)), ("step_00000002", None, (2, 2)), ("", "model", (0, 3))]
)
def test_start_from_forks_a_run_and_is_used_only_while_the_root_is_empty(path, tmp_path, source, select, expected):
    train_to(tmp_path / "base", 3)
    stored = files_under(tmp_path / "base")

    for _ in range(2):
        with CheckpointManager(model := stamped(0), root=path, every=1) as manager:
            assert (manager.resume(tmp_path / "base" / source, select=select), stamp_of(model)) == expected
            nn.init.constant_(model.weight, 50)
            manager.step()
        expected = expected[0] + 1, 50

    assert files_under(tmp_path / "base") == stored


@pytest.mark.filterwarnings("ignore:strict=False left keys out")
@pytest.mark.parametrize("call", ["resume", "rollback"])
def test_a_call_that_cannot_take_the_advised_keyword_says_where_it_goes(path, tmp_path, call):
    train_to(tmp_path / "base", 1), train_to(path, 3)
    model = stamped(0)
    model.register_buffer("added", torch.zeros(1))

    with CheckpointManager(model, root=path) as manager:
        if call == "resume":
            with pytest.raises(ckpt.CheckpointError, match=r"strict=False.*resume\(\) without start_from"):
                manager.resume(tmp_path / "base", strict=False)
            assert manager.resume(strict=False) == stamp_of(model) == 3
        else:
            with pytest.raises(ckpt.CheckpointError, match=r"strict=False.*new root, with this step as start_from"):
                manager.rollback(2)
            fork = CheckpointManager(model, root=tmp_path / "fork")
            assert fork.resume(folder_of(path, 2), strict=False) == stamp_of(model) == 2


def test_a_path_that_looks_like_a_keyword_adds_no_advice(tmp_path):
    train_to(root := tmp_path / "lr=1,resize=224", 1)
    with CheckpointManager(stamped(0), root=root) as manager, pytest.raises(ckpt.CheckpointError) as caught:
        manager.rollback(77)
    assert "no step 77" in str(caught.value) and "no such keyword" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:The checkpoint holds no random state")
@pytest.mark.parametrize(
    ("older", "newest", "step"),
    [
        ("checkpoint-90", "checkpoint-500", 500),
        ("global_step_5/actor", "global_step_40/actor", 40),
        ("iter_0000020", "iter_0000100", 100),
        ("step-60", "step-500", 500),
        ("step_00000060", "step_00000500", 500),
        (None, "final", 0),
    ],
)
def test_another_tools_steps_are_named_and_the_advice_works(path, capsys, older, newest, step):
    for stamp, name in enumerate([older, newest], 1):
        if name and name.startswith("checkpoint"):
            (path / name).mkdir(parents=True)
            save_file(stamped(stamp).state_dict(), path / name / "model.safetensors")
        elif name:
            dcp.save({"model": stamped(stamp).state_dict()}, checkpoint_id=path / name)

    with pytest.raises(ckpt.CheckpointError, match=f"start_from='{path / newest}'"):
        resumed(path)
    assert listing(path, capsys)["foreign"][-1]["path"] == str(path / newest)
    assert "unfinished" not in states(path, capsys).values()

    for start in (path / newest, *([path] if older else [])):
        manager = CheckpointManager(model := stamped(0), root=path)
        assert (manager.resume(start), stamp_of(model)) == (step, 2)
    manager.save(step + 1), manager.close()
    assert resumed(path) == (step + 1, 2)


def test_folders_that_hold_no_checkpoint_do_not_block_a_fresh_start(path):
    for name in ("logs/events.txt", "step-500/sample.png", "tokenizer/tokenizer.json"):
        (path / name).parent.mkdir(parents=True)
        (path / name).write_text("")

    assert resumed(path) == (0, 0)


@pytest.mark.parametrize("look", range(6))
@pytest.mark.parametrize("method", ["folders", "files", "get", "read_into"])
def test_a_resume_finds_a_step_while_another_job_saves_and_deletes(path, method, look):
    train_to(path, 1)
    train_to(moved_on := shutil.copytree(path, path.with_name("later")), 2, keep_last=1)
    calls = []

    def move_on(*_):
        calls.append(method)
        if len(calls) == look + 1:
            shutil.rmtree(path), moved_on.rename(path)

    with before(method, move_on):
        assert resumed(path) in [(1, 1), (2, 2)]


@pytest.mark.parametrize("fault", [FileNotFoundError, EOFError])
def test_one_bad_read_does_not_make_a_step_damaged(path, fault):
    save_steps(path, [1, 2])
    faults = [fault()]

    def fail_once(*_):
        if faults:
            raise faults.pop()

    with before("read_into", fail_once):
        assert resumed(path) == (2, 2)
    assert not faults and ckpt.Run(path).steps() == [1, 2]


def test_a_damaged_record_costs_only_its_own_change(path, caplog):
    train_to(path, 3)
    max((path / "history").glob("0*.json")).write_text("{")

    train_to(path, 4)

    assert resumed(path) == (4, 4) and "is damaged" in caplog.text


def test_a_stale_disk_neither_beats_the_run_nor_brings_a_deleted_step_back(path, tmp_path):
    node = {"local_dir": tmp_path / "a"}
    train_to(path, 1, **node)
    with full(path), pytest.raises(ckpt.CheckpointError, match="No space"):
        train_to(path, 3, every=3, **node)
    assert resumed(path, close=False, **node) == (3, 3)

    train_to(path, 2, offset=100, local_dir=tmp_path / "b")
    assert resumed(path, **node) == (2, 102)

    shutil.rmtree(folder_of(path, 2))
    assert resumed(path, local_dir=tmp_path / "b") == (1, 1)
    shutil.rmtree(path)
    with pytest.warns(ckpt.CheckpointWarning, match="local_dir holds the steps"):
        assert resumed(path, **node) == (0, 0)


@on_ranks(2)
def test_a_node_lost_before_the_first_upload_blocks_nothing_and_leaves_nothing(path, tmp_path):
    local = tmp_path / str(dist.get_rank())
    with full(path), pytest.raises(ckpt.CheckpointError, match="No space"):
        train_to(path, 3, every=3, local_dir=local)
    if dist.get_rank() == 1:
        shutil.rmtree(local)

    with pytest.warns(ckpt.CheckpointWarning, match="starts again"):
        train_to(path, 2, every=2, local_dir=local)

    assert names(local) == {"local-tier.json", "step_00000002"}


@pytest.mark.parametrize("is_new", [False, True])
def test_a_local_disk_that_takes_no_write_does_not_block_a_resume(path, tmp_path, is_new):
    train_to(path, 2, local_dir=tmp_path / "a")

    with before("put", disk_full), before("create", disk_full):
        assert resumed(path, local_dir=tmp_path / ("b" if is_new else "a")) == (2, 2)


def test_a_run_and_a_local_tier_of_the_last_release_resume_and_go_on(tmp_path, capsys):
    """Steps 1 and 2 are in the root, and step 3 was never uploaded."""
    root, local = release_run(tmp_path)
    assert resumed(root) == (2, 2)
    assert resumed(root, local_dir=local, close=False) == (3, 3)

    train_to(root, 4, local_dir=local, keep_every=1)  # Or a slow upload could pass over step 3.
    assert (resumed(root), ckpt.Run(root).steps()) == ((4, 4), [1, 2, 3, 4])

    assert main(["rollback", root, "1"]) == 0
    assert resumed(root, local_dir=local) == (1, 1)
    assert states(root, capsys) == {1: "committed", 2: "abandoned", 3: "abandoned", 4: "abandoned"}


def test_metadata_is_stored_with_each_step_and_shown_but_never_restored(path, capsys):
    config = {"args": Namespace(lr=0.1, data=Path("größe")), "dtype": torch.bfloat16, "clip": float("inf")}
    train_to(path, 1, metadata=config)

    shown = {"args": {"lr": 0.1, "data": "größe"}, "dtype": "torch.bfloat16", "clip": "Infinity"}
    assert listing(folder_of(path, 1), capsys)["metadata"] == shown
    main([folder_of(path, 1)])
    assert '"data": "größe"' in capsys.readouterr().out
    assert resumed(path, metadata=(other := {"lr": 1})) == (1, 1) and other == {"lr": 1}


def release_run(tmp_path):
    root, local = (shutil.copytree(FIXTURES / "run_1" / name, tmp_path / name) for name in ("root", "local"))
    (local / "local-tier.json").write_text(json.dumps({"id": "0", "root": str(root)}))
    return root, local


def test_a_late_upload_of_the_last_releases_step_does_not_undo_a_rollback(tmp_path):
    root, local = release_run(tmp_path)
    with CheckpointManager(stamped(0), root=root, local_dir=local) as manager:
        assert manager.resume() == 3
        main(["rollback", root, "1"])

    assert resumed(root) == resumed(root, local_dir=local) == (1, 1)


def test_going_forward_to_the_last_releases_step_abandons_the_other_branch(tmp_path):
    root, local = release_run(tmp_path)
    main(["rollback", root, "1"])
    with full(root), pytest.raises(ckpt.CheckpointError, match="No space"):
        train_to(root, 2, offset=100, local_dir=local)

    assert main(["rollback", root, "2"]) == 0

    assert resumed(root, local_dir=local) == (2, 2)


def test_the_command_does_not_go_forward_to_a_step_that_has_lost_its_data(path):
    train_to(path, 3)
    main(["rollback", path, "2"])
    next(folder_of(path, 3).glob("rank0-*")).unlink()

    assert main(["rollback", path, "3"]) == 2


def test_a_loaded_step_is_saved_over_a_later_one_only_once_it_has_been_trained(path):
    train_to(path, 5)
    with CheckpointManager(model := stamped(0), root=path) as manager:
        manager.load_checkpoint(folder_of(path, 2))
        with pytest.raises(ckpt.CheckpointError, match="would overwrite"):
            manager.save(5)
        assert resumed(path) == (5, 5)
        nn.init.constant_(model.weight, 104)
        manager.save(4)

    assert resumed(path) == (4, 104)


def test_a_claim_whose_reply_was_lost_does_not_supersede_its_own_job(path):
    def fail_after_the_claim(store):
        if store.url.endswith("history") and (path / "history").exists() and faults:
            raise faults.pop()

    faults = [TimeoutError("the reply was lost")]
    with watching(path, "files", fail_after_the_claim):
        train_to(path, 2, max_failures=1)

    assert not faults and resumed(path) == (2, 2)


@on_ranks(2)
def test_ranks_that_roll_back_to_different_steps_are_refused(path):
    train_to(path, 2)
    with pytest.raises(ckpt.CheckpointError, match="ranks disagree"):
        CheckpointManager(stamped(0), root=path).rollback(1 + dist.get_rank())
