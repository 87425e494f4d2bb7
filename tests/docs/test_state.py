"""The code of the pages on states and on the position in the data runs as written, and does what they say."""

from fractions import Fraction
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import ckpt
from ckpt.core import values
from tests.docs.given import Given, runs
from tests.support.states import assert_same, noise

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@runs("docs/guide.md")
def test_the_guide(page):
    page.run('"epoch": 3', **(saved := Given(steps=2)).names)
    names = page.run("report = ", **(loaded := Given(seed=1)).names)
    assert (names["epoch"], names["report"]) == (3, ckpt.LoadReport())
    assert_same(loaded.contents, saved.contents)

    assert page.run("async_save", **loaded.names, state=names["state"])["future"].done()
    assert_same(page.run("ckpt.read", ckpt=ckpt)["weights"], saved.weights)

    assert page.run("PerRank", **saved.names, tokens_on_this_rank=7)["tokens_on_this_rank"] == 7

    with mock.patch.dict(values._BY_TYPE), mock.patch.dict(values._BY_TAG):
        page.run("register_codec", ckpt=ckpt)
        ckpt.save({"third": Fraction(1, 3)}, "fraction")
        assert_same(ckpt.read("fraction"), {"third": Fraction(1, 3)})


@runs("docs/surgery.md")
def test_surgery(page):
    def job(body="body", words=3, rate=0.5):
        model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(words, 2), body: torch.nn.Linear(2, 2)})
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), rate)}

    ckpt.save(old := job(rate=0.1), "runs/old")
    page.run("select=", **(new := job()))
    assert_same(new["model"].state_dict(), old["model"].state_dict())
    assert new["optimizer"].param_groups[0]["lr"] == 0.5

    names = page.run("resize=", ckpt=ckpt, **(new := job(words=5)))
    assert names["report"].resized == {"model.embed.weight": ((3, 2), (5, 2))}
    assert torch.equal(new["model"].embed.weight[:3], old["model"].embed.weight)

    page.run("rename=", ckpt=ckpt, **(new := job("backbone")))
    assert torch.equal(new["model"].backbone.weight, old["model"].body.weight)

    new["model"].embed.requires_grad_(False)
    page.run("Trainable", ckpt=ckpt, **new)
    assert ckpt.read("runs/adapter")["model"].keys() == {"backbone.weight", "backbone.bias"}


class KilledError(Exception):
    pass


def batches_around_a_kill(page, phrase, after, given):
    """The batches of a job that dies after so many, and those of the job that resumes it. `given` makes their names."""
    before, resumed = [], []

    def train_until_killed(batch):
        if len(before) == after:
            raise KilledError
        before.append(batch)

    with pytest.raises(KilledError):
        page.run(phrase, **Given().names, **given(), train_on=train_until_killed)
    page.run(phrase, **Given(seed=1).names, **given(), train_on=resumed.append)
    return before, resumed


@runs("docs/data-position.md")
def test_the_position_in_the_data(page, monkeypatch):
    import datasets  # Here, since it is slow to import.

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    dataset = noise(14, 3)
    first, second = Given(), Given(seed=1)
    for job in (first, second):
        page.run("ElasticSampler", **job.names, dataset=dataset, train_on=job.train, total_steps=510)
    assert (first.steps, second.steps) == (510, 10)
    assert_same(second.contents, first.contents)

    # The only save comes after the last batch of the first epoch.
    names = {"DataLoader": DataLoader, "dataset": dataset, "epochs": 3}
    before, resumed = batches_around_a_kill(page, 'extra["epoch"]', 10, names.copy)
    assert len(resumed) == 14
    assert_same(resumed[:3], before[7:])

    def stream():
        return {"stream": datasets.Dataset.from_dict({"x": list(range(10))}).to_iterable_dataset(2)}

    _, resumed = batches_around_a_kill(page, "StatefulDataLoader", 3, stream)
    assert [batch["x"].tolist() for batch in resumed] == [[4, 5], [6, 7], [8, 9]]
