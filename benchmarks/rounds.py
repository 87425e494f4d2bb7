"""The steps that the suites' rounds are made of, and the figures that they gather."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from benchmarks import page_cache
from benchmarks.contenders import Contender
from benchmarks.ranks import timed
from benchmarks.suite import Timing
from benchmarks.workloads import check_loaded, erase


class Figures(defaultdict[tuple[str, str], list[float]]):
    """A value for each round, by contender and measure."""

    def __init__(self) -> None:
        super().__init__(list)

    def timings(self, workload: str) -> list[Timing]:
        return [Timing(workload, name, measure, values) for (name, measure), values in self.items()]


def warm_up(contenders: Mapping[str, Contender], folder: Path, in_background: bool = False) -> None:
    """A run saves many times, so the save that fills a contender's caches is left off the clock."""
    for name, contender in contenders.items():
        if contender.keeps_caches:
            if in_background:
                contender.async_save(folder / name)()
            else:
                contender.save(folder / name)
            page_cache.delete(folder / name)


def checked_load(name: str, contender: Contender, path: Path, seconds: list[float]) -> None:
    """Time a load into the contender's own state, which is erased before and compared afterwards."""
    erase(contender.state)
    with timed(seconds):
        contender.load(contender.state, path)
    contender.unpack(contender.state)
    check_loaded(name, contender.state)
