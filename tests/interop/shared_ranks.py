"""One launch of ranks for many tests, since importing transformers on each takes longer than all of them."""

import functools
import inspect
import pkgutil

from tests.support.ranks import run_ranks


class SharedRanks:
    """Decorates tests whose bodies run on every rank. They may take `tmp_path`, and no other fixture.

    The first one to be run launches them all. If any fails, each gets a launch of its own, and so its own verdict.
    """

    def __init__(self, world_size):
        self._world_size, self._tests, self._all_pass = world_size, [], None

    def __call__(self, test):
        self._tests.append(name := f"{test.__module__}:{test.__name__}.body")

        @functools.wraps(test)
        def launch(tmp_path_factory):
            if self._all_pass is None:
                try:
                    self._run(self._tests, tmp_path_factory)
                except AssertionError:
                    self._all_pass = False
                    self._run([name], tmp_path_factory)
                    raise  # It may be that they fail only together, which must not pass unseen.
                self._all_pass = True
            elif not self._all_pass:
                self._run([name], tmp_path_factory)

        del launch.__wrapped__  # Or pytest would ask for the fixtures of the body.
        launch.body = test
        return launch

    def _run(self, tests, tmp_path_factory):
        run_ranks(self._world_size, _run_each, [(test, tmp_path_factory.mktemp("ranks")) for test in tests])


def _run_each(tests):
    for name, folder in tests:
        test = pkgutil.resolve_name(name)
        test(*[folder for _ in inspect.signature(test).parameters])


on_two_ranks, on_four_ranks = SharedRanks(2), SharedRanks(4)
