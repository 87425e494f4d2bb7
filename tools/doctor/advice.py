"""What the measured speeds mean for a training job."""

from __future__ import annotations

from collections.abc import Mapping

from rich.filesize import decimal

from ckpt.tools.doctor.findings import RAW_WRITE, SAVE, STALL, Speed, Verdict

_TELLING_SECONDS = 0.5  # Below this, a figure is mostly the fixed cost of a call.
_SLOW_HOST = 200e6  # Bytes a second.
_EXAMPLE = 10**9


def judge_speed(speeds: Mapping[str, Speed], ranks: int, hosts: int, is_local: bool) -> Verdict:
    raw, save, stall = speeds[RAW_WRITE], speeds[SAVE], speeds[STALL]
    if save.bytes < ranks * _EXAMPLE // 100 and raw.seconds < _TELLING_SECONDS:
        return Verdict("ok", "too little data to judge: the times are mostly fixed costs")
    advice = []
    if raw.seconds > _TELLING_SECONDS and raw.rate / hosts < _SLOW_HOST:
        advice.append(
            f"The storage takes only {decimal(int(raw.rate / hosts))}/s from each host. Save in the background, and "
            "give the manager a local_dir on each node's own disk, so that a commit does not wait for this storage."
        )
    if save.seconds > 2 * raw.seconds + _TELLING_SECONDS:
        advice.append(
            f"A save takes {save.seconds / raw.seconds:.1f}x as long as a raw write. Check that each rank has two free "
            "cores (--cpus-per-task in Slurm), and that no other job is using the "
            + ("disk." if is_local else "network.")
        )
    if stall.seconds > _TELLING_SECONDS:
        advice.append("To shorten the stall, give the manager overlap=True, which copies during the next pass.")
    detail = f"at these rates, 1 GB on each rank takes {ranks * _EXAMPLE / save.rate:.1f} s to save"
    if save.bytes >= ranks * _EXAMPLE // 10:  # The stall of a smaller state says little about a large one.
        detail += f", or stalls training {ranks * _EXAMPLE / stall.rate:.2f} s"
    return Verdict("warning" if advice else "ok", detail, " ".join(advice))
