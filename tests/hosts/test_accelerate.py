"""An Accelerator keeps its settings. The stock one's unbroken run is the oracle."""

import itertools
import os
import signal

import accelerate
import pytest
import torch

import ckpt
from ckpt.interop.huggingface import Accelerator
from tests.hosts.jobs import Job, network, sigkill_before_commit_of
from tests.hosts.jobs.accelerate import Counter
from tests.support.disk import watching
from tests.support.ranks import run_ranks

STATEFUL = {"use_stateful_dataloader": True}
LOADERS = {
    "plain": {},
    "seedable": {"loaders": {"use_seedable_sampler": True}},
    "workers": {"workers": 2},
    "stateful": {"loaders": STATEFUL},
    "stateful workers": {"loaders": STATEFUL, "workers": 1},
    "stream": {"is_stream": True},
    "stream on each rank": {"is_stream": True, "loaders": {"dispatch_batches": False}},
    "skipped": {"skip": "method"},
}


@pytest.fixture
def job(tmp_path):
    return Job("accelerate", "ddp", tmp_path / "ours")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", LOADERS)
def test_a_prepared_loader_goes_on_exactly(job, name, ranks):
    """torchdata does not restore the random streams of its workers."""
    job = job.but(every=1, options=LOADERS[name], is_random=name != "stateful workers")
    for steps in (1, 4, 5, 8):
        job.but(steps=steps).run(ranks)
    outcome = job.run(ranks)
    assert outcome.steps == [9, 10, 11, 12] and not outcome.warnings
    outcome.assert_equals(job.stock().run(ranks))


def test_accelerates_own_function_for_skipping_skips_once(job):
    job = job.but(is_random=False, options={"skip": accelerate.skip_first_batches})
    job.but(steps=3).run()
    job.run().assert_equals(job.stock().run())


@pytest.mark.parametrize("layout", ["fsdp2-full", "zero2", "zero3"])
def test_a_stock_folder_moves_in_on_other_ranks_and_goes_on_as_ours(job, layout):
    job = job.but(layout=layout, is_random=False, options={"shuffle": False, "skip": "method"})
    job.but(is_stock=True, steps=3).run()
    job.but(steps=6).run(3)
    outcome = job.but(layout="ddp").run(1)
    assert outcome.steps[0] == 7
    outcome.assert_equals(job.stock().run(), tolerance=1e-4)


def test_the_total_limit_deletes_only_after_the_commit(job):
    job = job.but(options={"total_limit": 1})
    job.but(before_step=sigkill_before_commit_of(6)).run(may_die=(0, 1))
    assert [path.name for path in job.folder.glob("checkpoints/checkpoint_*")] == ["checkpoint_0"]
    job.run()
    assert [path.name for path in job.folder.glob("checkpoints/checkpoint_*")] == ["checkpoint_3"]


def with_hooks(accelerator):
    def save(models, weights, folder):
        torch.save(len(weights), os.path.join(folder, f"mine{accelerator.process_index}.pt"))

    def load(models, folder):
        assert torch.load(os.path.join(folder, f"mine{accelerator.process_index}.pt")) == 1

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def test_hooks_get_a_folder_that_goes_with_its_step(job):
    job = job.but(options={"total_limit": 1, "prepare": with_hooks})
    job.but(steps=6).run()
    assert job.run().steps[0] == 7
    assert [path.name for path in job.folder.glob("checkpoints/step_*")] == ["step_00000003"]


def two_models(kind, folder, action, registered=1):
    accelerator = kind(cpu=True)
    models = [network(False) for _ in range(2)]
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    accelerator.prepare(*models, *optimizers)
    accelerator.register_for_checkpointing(*(counters := [Counter() for _ in range(registered)]))
    if action == "save":
        for model, optimizer in zip(models, optimizers, strict=True):
            model(torch.ones(8)).sum().backward()
            optimizer.step()
        counters[0].step = 7
        accelerator.save_state(folder)
        assert kind is not Accelerator or "manifest.json" in os.listdir(folder)
    else:
        accelerator.load_state(folder)
    moments = [state["exp_avg"].tolist() for optimizer in optimizers for state in optimizer.state.values()]
    return [p.tolist() for model in models for p in model.parameters()], moments, counters[0].step


@pytest.mark.parametrize("saver", [Accelerator, accelerate.Accelerator], ids=["ours", "stock"])
def test_a_given_folder_holds_several_models_and_registered_objects(path, saver):
    assert run_ranks(1, two_models, saver, path, "save") == run_ranks(1, two_models, Accelerator, path, "load")
    with pytest.raises(AssertionError, match="more registered objects"):
        run_ranks(1, two_models, Accelerator, path, "load", registered=0)


def test_a_folder_on_a_disk_gets_the_storage_options(path):
    def train():
        accelerator = Accelerator(cpu=True, checkpointing={"storage_options": {"write_threads": 1}})
        accelerator.prepare(network(False))
        with watching(path, "create", lambda store, *_: threads.add(store._options.write_threads)):
            accelerator.save_state(path)
        return threads

    threads = set()
    assert run_ranks(1, train) == [{1}]


def test_a_changed_model_is_told_where_the_advised_keyword_goes(path):
    def train():
        saved = torch.nn.Embedding(4, 2)
        (accelerator := Accelerator(cpu=True)).prepare(saved, torch.optim.AdamW(saved.parameters()))
        accelerator.save_state(path)
        (accelerator := Accelerator(cpu=True)).prepare(grown := torch.nn.Embedding(6, 2))
        with pytest.raises(ckpt.CheckpointError, match=r"resize=.*pass it to ckpt\.load\("):
            accelerator.load_state(path)
        ckpt.load({"model": grown}, path, select="model", resize="*")
        assert torch.equal(grown.weight[:4], saved.weight)

    run_ranks(1, train)


def test_only_the_trainings_own_pass_goes_on_after_a_load(path):
    def prepared(has_optimizer):
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
        rows = [torch.utils.data.DataLoader(torch.ones(4, 1)) for _ in range(2)]
        return accelerator, *accelerator.prepare(model, *rows, *[torch.optim.Adam(model.parameters())] * has_optimizer)

    def batches_after_a_load(has_optimizer):
        accelerator, _, training, validation, *_ = prepared(has_optimizer)
        accelerator.load_state(path)
        return len(list(training)), len(list(validation))

    def train():
        accelerator, model, training, validation, _ = prepared(True)
        for _ in validation:
            break
        batches, _ = iter(training), next(iter(training))
        for rows in itertools.islice(batches, 3):
            accelerator.backward(model(rows).sum())
        accelerator.save_state(path)
        accelerator, model, *_ = prepared(False)
        accelerator.load_state(path)
        with pytest.warns(ckpt.CheckpointWarning, match="begun at their first batch"):
            accelerator.backward(model(rows).sum())
        return batches_after_a_load(True), batches_after_a_load(False)

    assert run_ranks(1, train) == [((1, 4), (4, 4))]


def test_a_loose_parameter_resumes_from_extra_as_its_refusal_advises(path):
    def prepared(is_in_extra):
        model, scale = torch.nn.Linear(1, 1), torch.nn.Parameter(torch.rand(()))
        accelerator = Accelerator(cpu=True, checkpointing={"extra": {"scale": scale}} if is_in_extra else None)
        return accelerator, scale, *accelerator.prepare(model, torch.optim.Adam([*model.parameters(), scale]))

    def train():
        with pytest.raises(ckpt.CheckpointError, match="put a loose parameter in extra"):
            prepared(False)[0].save_state(path)
        accelerator, saved, model, optimizer = prepared(True)
        accelerator.backward(model(saved[None]).sum()), optimizer.step()
        accelerator.save_state(path)
        accelerator, scale, _, resumed = prepared(True)
        accelerator.load_state(path)
        assert scale == saved and resumed.state[scale]["exp_avg"] == optimizer.state[saved]["exp_avg"]

    run_ranks(1, train)


def test_a_changed_host_fails_at_construction(monkeypatch):
    monkeypatch.delattr(accelerate.Accelerator, "skip_first_batches")
    with pytest.raises(ckpt.CheckpointError, match=r"Accelerator\.skip_first_batches is gone"):
        Accelerator()


def counting(folder):
    naming = accelerate.utils.ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=naming)
    accelerator.prepare(network(False))
    accelerator.register_for_checkpointing(counter := Counter())
    return accelerator, counter


def test_looking_at_earlier_checkpoints_abandons_none_and_a_new_run_moves_them_aside(tmp_path):
    def train(steps):
        accelerator, counter = counting(tmp_path)
        for counter.step in steps:
            accelerator.save_state()
        accelerator.end_training()

    def look(*names):
        accelerator, counter = counting(tmp_path)
        return [(accelerator.load_state(name and tmp_path / "checkpoints" / name), counter.step)[1] for name in names]

    run_ranks(1, train, [10, 11, 12])
    assert run_ranks(1, look, "checkpoint_0", "checkpoint_1") == [[10, 11]]
    assert run_ranks(1, look, None) == [[12]]
    run_ranks(1, train, [20])
    assert run_ranks(1, look, None, "earlier-1/step_00000002") == [[20, 12]]


def test_a_script_that_names_its_folders_stops_at_the_save_after_a_signal(tmp_path):
    def train():
        (accelerator := Accelerator(cpu=True)).prepare(network(False))
        accelerator.save_state(tmp_path / "first")
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(ckpt.Preempted):
            accelerator.save_state(tmp_path / "second")

    run_ranks(1, train)
    assert (tmp_path / "second" / "manifest.json").exists()


def test_a_save_by_the_main_process_alone_says_what_to_change(tmp_path):
    def train():
        (accelerator := Accelerator(cpu=True, checkpointing={"timeout": 2})).prepare(network(False))
        accelerator.save_state(tmp_path / "all")
        if accelerator.is_main_process:
            with pytest.raises(ckpt.CheckpointError, match="is_main_process"):
                accelerator.save_state(tmp_path / "one")
        accelerator.wait_for_everyone()

    run_ranks(2, train)
