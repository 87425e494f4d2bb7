"""Four torchrun agents on hosts of their own lose one node, and with it nothing that was protected."""

import pytest

from tests.support.hosts import run_apart
from tests.support.stress import trials


@pytest.mark.timeout(trials(300, 3600))
def test_a_run_that_loses_any_node_resumes_its_last_protected_step_and_ends_with_the_unbroken_runs_weights(tmp_path):
    run_apart("tests.promises.node_losses", tmp_path, trials(2, 100), timeout=trials(280, 3500))
