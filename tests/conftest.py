import os

import hypothesis
import pytest

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", AWS_EC2_METADATA_DISABLED="true")

hypothesis.settings.register_profile("untimed", deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow])
hypothesis.settings.load_profile("untimed")


@pytest.fixture
def path(tmp_path):
    """Where a test's checkpoint goes; nothing is there yet."""
    return tmp_path / "checkpoint"
