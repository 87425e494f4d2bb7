"""Whole catalogues of optimizers and schedulers. Whatever a `torch.save` round trip resumes exactly, ckpt does too."""

import enum
import importlib
import inspect
import io
import random
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import ckpt
from tests.support.ranks import run_ranks
from tests.support.states import noise
from tests.support.stress import STRESS, dice_for

pytestmark = pytest.mark.filterwarnings("ignore")

SCHEDULERS = {
    "LambdaLR": (lambda step: 0.9**step,),
    "MultiplicativeLR": (lambda step: 0.9,),
    "StepLR": (2,),
    "MultiStepLR": ([2, 5],),
    "ExponentialLR": (0.9,),
    "CosineAnnealingLR": (7,),
    "CosineAnnealingWarmRestarts": (3,),
    "CyclicLR": (0.001, 0.1, 2),
    "OneCycleLR": (0.1, 20),
    "ReduceLROnPlateau": ("max", 0.5, 1),
}


def classes_in(package):
    """The optimizers that a package exports, by name."""
    module = importlib.import_module(package)
    return {n: c for n, c in vars(module).items() if inspect.isclass(c) and issubclass(c, torch.optim.Optimizer)}


def make_optimizer(cls, model):
    """In the first of the usual ways that it takes."""
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    special = {
        "GSAM": lambda: gsam(cls, model),
        "WSAM": lambda: cls(model, list(model.parameters()), torch.optim.AdamW),
        "SpectralSphere": lambda: cls(matrices),
        "DeMo": lambda: cls(list(model.parameters())),
    }
    if cls.__name__ in special:
        return special[cls.__name__]()
    if cls.__module__.startswith("bitsandbytes") and ("SGD" in cls.__name__ or "LARS" in cls.__name__):
        return cls(list(model.parameters()), lr=0.01, momentum=0.9)
    ways = [
        lambda: cls(list(model.parameters())),
        lambda: cls(list(model.parameters()), lr=0.01),
        lambda: cls(matrices),
        lambda: cls([{"params": matrices, "use_muon": True}, {"params": others, "use_muon": False}]),
        lambda: cls(torch.optim.AdamW(model.parameters())),
        lambda: cls(list(model.parameters()), torch.optim.AdamW),
        lambda: cls(list(model.parameters()), num_iterations=20),
        lambda: cls(list(model.parameters()), num_data=8),
        lambda: cls(model),
    ]
    for way in ways[:-1]:
        try:
            return way()
        except Exception:
            continue
    return ways[-1]()


def gsam(cls, model):
    from pytorch_optimizer import LinearScheduler, ProportionScheduler

    base = torch.optim.AdamW(model.parameters())
    return cls(model.parameters(), base, model, ProportionScheduler(LinearScheduler(base, 20, 0.1), 0.1))


def make_scheduler(name, optimizer):
    if name in ("SequentialLR", "ChainedScheduler"):
        inner = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 7)]
        return (
            lr_scheduler.SequentialLR(optimizer, inner, [2]) if "Seq" in name else lr_scheduler.ChainedScheduler(inner)
        )
    return getattr(lr_scheduler, name)(optimizer, *SCHEDULERS.get(name, ()))


def job(cls, scheduler=None, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 4))
    state = {"model": model, "optimizer": make_optimizer(cls, model)}
    return state | ({"scheduler": make_scheduler(scheduler, state["optimizer"])} if scheduler else {})


def train(state):
    def forward():
        return (model(noise(8, 64)) - noise(8, 4)).square().mean()

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        (loss := forward()).backward(create_graph=kind in ("AdaHessian", "SophiaH"))
        for parameter in model.parameters() if kind == "SparseAdam" else ():
            parameter.grad = parameter.grad.to_sparse()
        return loss

    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model, optimizer, scheduler = state["model"], state["optimizer"], state.get("scheduler")
    kind = type(optimizer).__name__
    getattr(optimizer, "train", bool)()
    for _ in range(4):
        if hasattr(optimizer, "fused_backward"):
            if getattr(optimizer, "clip_grad_norm", None):
                optimizer.grad_norm(forward())
            optimizer.fused_backward(forward(), 0.01)
            continue
        loss = closure().item()
        optimizer.step((lambda: (model(noise(8, 64)), closure())) if kind == "GSAM" else closure)
        if scheduler:
            scheduler.step(*[loss] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return [parameter.detach().numpy().tobytes() for parameter in model.parameters()]


def verdict(make, path):
    try:
        saved, by_torch, by_ckpt = make(seed=0), make(seed=1), make(seed=1)
        train(saved)
        torch.save({name: part.state_dict() for name, part in saved.items()}, file := io.BytesIO())
    except Exception:
        return "does not train here"
    try:
        ckpt.save(saved, path)
        ckpt.load(by_ckpt, path)
        problem = None
    except ckpt.CheckpointError as error:
        problem = str(error)
    try:
        for name, own in torch.load(io.BytesIO(file.getvalue()), weights_only=False).items():
            by_torch[name].load_state_dict(own)
        if train(by_torch) != (expected := train(saved)):
            return "torch.save is not exact"
    except Exception:
        return "torch.save is not exact"
    if problem:
        return "keeps an arbitrary object" if "register_codec" in problem else f"FAULT: {problem}"
    return "exact" if train(by_ckpt) == expected else "FAULT: not exact"


def sweep(makers, folder):
    with mock.patch.object(torch, "compile", lambda function, **_: function):  # The same sums, with no C++ compiler.
        verdicts = {name: verdict(make, folder / name) for name, make in makers.items()}
    for kind in sorted(set(verdicts.values())):
        names = [name for name in verdicts if verdicts[name] == kind]
        print(f"\n{len(names)} {kind}:", *(names if kind != "exact" else ()))
    assert not {name: found for name, found in verdicts.items() if found.startswith("FAULT")}
    return list(verdicts.values())


@pytest.mark.parametrize("package", ["torch.optim", "pytorch_optimizer", "torchao.optim", "bitsandbytes.optim"])
def test_every_optimizer_of(package, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # bitsandbytes would fetch a kernel.
    classes = classes_in(package)
    names = sorted(classes) if STRESS else dice_for(package).sample(sorted(classes), min(len(classes), 20))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # Some of them need one.
    try:
        assert "exact" in sweep({name: partial(job, classes[name]) for name in names}, tmp_path)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", ["Conda", "ScalableShampoo"])
def test_an_arbitrary_object_is_refused_and_the_advice_works(name, tmp_path):
    def trial():
        make = partial(job, classes_in("pytorch_optimizer")[name])
        assert verdict(make, tmp_path) == "keeps an arbitrary object"
        modules = [module for key, module in sys.modules.items() if key.startswith("pytorch_optimizer.optimizer.")]
        classes = {cls for module in modules for _, cls in inspect.getmembers(module, inspect.isclass)}
        for cls in (cls for cls in classes if cls.__module__.startswith("pytorch_optimizer.")):
            if not issubclass(cls, enum.Enum | torch.optim.Optimizer):
                ckpt.register_codec(cls, vars, partial(from_attributes, cls))
        assert verdict(make, tmp_path) == "exact"

    run_ranks(1, trial)


def from_attributes(cls, attributes):
    vars(instance := object.__new__(cls)).update(attributes)
    return instance


def test_every_scheduler_of_torch(tmp_path):
    names = set(lr_scheduler.__all__) - {"LRScheduler"}
    assert set(sweep({name: partial(job, torch.optim.SGD, name) for name in names}, tmp_path)) == {"exact"}
