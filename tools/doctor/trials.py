"""Saves and loads through ckpt's public API, each timed, and each checked against values that ckpt has not touched."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace

import torch

import ckpt
from ckpt.core.devices import pinned
from ckpt.core.errors import enumerate_some
from ckpt.core.memory import host_bytes
from ckpt.storage import Storage
from ckpt.tools.doctor import sizing
from ckpt.tools.doctor.findings import COPY, RAW_READ, RAW_WRITE, SAVE, STALL, Speed, Verdict
from ckpt.tools.doctor.raw import evict
from ckpt.tools.doctor.sample import Layout, Sample
from ckpt.tools.doctor.team import Team, seconds_of, synchronize


class Trials:
    """The doctor's saves and loads, one method for each check. `save` comes first, since the loads read its files."""

    def __init__(self, team: Team, folder: Storage, device: torch.device, share: int) -> None:
        self._team, self._folder, self._device, self._share = team, folder, device, share
        self._checkpoint, self._total = folder.child("checkpoint"), share * team.size

    def save(self) -> Verdict:
        # A job pays only once for the imports and the threads of its first save.
        self._save(self._sample("rows", 1, sizing.rounded(0)), self._checkpoint)
        seconds = self._save(self._sample("rows", 1), self._checkpoint)
        return Verdict("ok", "committed", speeds={SAVE: Speed(self._total, seconds, RAW_WRITE)})

    def load(self) -> Verdict:
        verdict, seconds = self._load(self._sample("rows"), 1, "in the saved layout")
        return replace(verdict, speeds={"load": Speed(self._total, seconds, RAW_READ)})

    def resharded_load(self) -> Verdict:
        verdict, seconds = self._load(self._sample("columns"), 1, "from rows to columns")
        return replace(verdict, speeds={"resharded load": Speed(self._total, seconds, RAW_READ)})

    def replicated_load(self) -> Verdict:
        sample = self._sample("replicated", 2)
        self._save(sample, self._checkpoint)
        verdict, seconds = self._load(sample, 2, "whole on every rank")
        return replace(verdict, speeds={"replicated load, as delivered": Speed(self._total, seconds)})

    def background_save(self) -> Verdict:
        sample = self._sample("rows")
        speeds = {COPY: Speed(self._total, self._plain_copy(sample))}
        for version, name in enumerate(["stall of the first background save", STALL], 3):
            speeds[name] = Speed(self._total, self._save_in_background(sample, version), COPY)
        return replace(self._load(sample, version, "although the state changed during the save")[0], speeds=speeds)

    def manager(self) -> Verdict:
        """A small run: its history, retention, and a resume by another manager."""
        root, model = self._folder.child("run"), torch.nn.Module()
        self._team.own("the manager", lambda: model.register_buffer("step", torch.zeros(8, device=self._device)))
        step, timeout = model.get_buffer("step"), self._team.timeout
        with ckpt.CheckpointManager(model, root=root, keep_last=1, handle_signals=False, timeout=timeout) as manager:
            manager.resume()
            for number in (1, 2):
                step.fill_(number)
                manager.save(number)
        step.zero_()
        self._team.barrier("the manager")
        with ckpt.CheckpointManager(model, root=root, handle_signals=False, timeout=timeout) as manager:
            resumed = manager.resume()
        is_right = self._team.agree("the manager", lambda: resumed == 2 and step.tolist() == [2] * 8, all)
        kept = self._team.first("the manager", lambda: len(ckpt.Run(root).steps()))
        if is_right and kept == 1:
            return Verdict("ok", "a run saved two steps, kept the last and resumed from it")
        detail = f"a run that should keep only step 2 kept {kept} steps, and did {'' if is_right else 'not '}resume it"
        return Verdict("failed", detail, "Do not keep a run here. Try another path, to see if the storage is why.")

    def _sample(self, layout: Layout, version: int = 0, share: int | None = None) -> Sample:
        team = self._team
        sample = team.own("memory", lambda: Sample(layout, share or self._share, team.rank, team.size, self._device))
        if version:
            self._on_device(lambda: sample.fill(version))
        return sample

    def _on_device(self, work: Callable[[], object]) -> None:
        self._team.own("the devices", work)
        self._team.own("the devices", lambda: synchronize(self._device))

    def _save(self, sample: Sample, path: Storage) -> float:
        return self._team.time_call("a save", lambda: ckpt.save(sample.state, path, timeout=self._team.timeout))

    def _save_in_background(self, sample: Sample, version: int) -> float:
        self._on_device(lambda: sample.fill(version))
        start = time.perf_counter()
        pending = ckpt.async_save(sample.state, self._checkpoint, timeout=self._team.timeout)
        stall = time.perf_counter() - start
        sample.erase()  # As the next step of the training would.
        pending.result()
        return self._team.most("a background save", lambda: stall)

    def _plain_copy(self, sample: Sample) -> float:
        """The seconds of a copy into host memory that is already there, the least that a background save has to do."""

        def copy() -> float:
            memory = host_bytes(self._share).zero_()
            slots = memory.view(torch.int32).split([tensor.numel() for tensor in sample.tensors])
            pairs = [(slot.view(tensor.shape), tensor) for slot, tensor in zip(slots, sample.tensors, strict=True)]
            with pinned(memory, None if self._device.type == "cpu" else self._device):
                return seconds_of(lambda: [slot.copy_(tensor) for slot, tensor in pairs])

        return self._team.most(COPY, copy)

    def _evict_own_files(self) -> None:
        if self._checkpoint.is_local:
            own = f"rank{self._team.rank}-"  # Only the host that wrote a file is sure to have it cached.
            evict(self._checkpoint, [name for name in os.listdir(self._checkpoint.url) if name.startswith(own)])

    def _load(self, sample: Sample, version: int, how: str) -> tuple[Verdict, float]:
        def load() -> None:
            ckpt.load(sample.state, self._checkpoint, timeout=self._team.timeout)
            synchronize(self._device)

        def first_wrong(each: list[list[str]]) -> str | None:
            return next((f"{enumerate_some(keys, 3)} on rank {rank}" for rank, keys in enumerate(each) if keys), None)

        self._on_device(sample.erase)
        self._team.own("a load", self._evict_own_files)
        seconds = self._team.time_call("a load", load)
        if wrong := self._team.agree("the values", lambda: sample.wrong_keys(version), first_wrong):
            advice = "Do not use ckpt here. Have the memory and the devices tested, and report this output as a bug."
            return Verdict("failed", f"wrong values in {wrong}", advice), seconds
        return Verdict("ok", f"every value is right, {how}"), seconds
