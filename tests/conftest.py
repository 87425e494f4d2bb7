import contextlib
import os
import secrets

import pytest

from tests.support import clouds, s3
from tests.support.proxy import proxy_to
from tests.support.ranks import end_shared_ranks
from tests.support.stress import SEED

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
clouds.keep_clients_on_loopback()

with contextlib.suppress(ImportError):  # tests/gpu runs without it. The tests that need it import it themselves.
    from hypothesis import HealthCheck, settings

    settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
    settings.load_profile("untimed")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"The trials were drawn with CKPT_SEED={SEED}.")


def pytest_sessionfinish():
    end_shared_ranks()


@pytest.fixture
def path(tmp_path):
    """Where a test's checkpoint goes; nothing is there yet."""
    return tmp_path / "checkpoint"


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.serve(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """A fresh prefix on the server. Its endpoint and keys are in the environment, which ranks inherit."""
    for name in s3.inherited_settings():
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3.BUCKET}/{secrets.token_hex(6)}"


@pytest.fixture
def s3_proxy(s3_server, s3_url, monkeypatch):
    """Stands between the test, with its ranks, and `s3_url`."""
    with proxy_to(s3_server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    with clouds.serve_gcs(tmp_path_factory.mktemp("gcs")) as server:
        yield server


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    with clouds.serve_azure(tmp_path_factory.mktemp("azure")) as server:
        yield server


@pytest.fixture
def gcs_url(gcs_server, monkeypatch):
    clouds.point_at(gcs_server, gcs_server.port, monkeypatch)
    return f"gs://{s3.BUCKET}/{secrets.token_hex(6)}"


@pytest.fixture
def azure_url(azure_server, monkeypatch):
    clouds.point_at(azure_server, azure_server.port, monkeypatch)
    return f"az://{s3.BUCKET}/{secrets.token_hex(6)}"


@pytest.fixture(params=["s3", "gcs", "azure"])
def cloud(request, monkeypatch):
    """A fresh prefix on each service's server, behind a proxy."""
    url, server = (request.getfixturevalue(f"{request.param}_{part}") for part in ("url", "server"))
    with proxy_to(server.port) as proxy:
        clouds.point_at(server, proxy.server_port, monkeypatch)
        yield clouds.Cloud(request.param, url, server, proxy)
