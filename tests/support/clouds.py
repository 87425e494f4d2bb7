"""Emulators of Cloud Storage and of Azure Blob Storage on loopback, and what tests do with any service."""

import base64
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import fsspec.config
import pytest

from tests.support.proxy import Proxy
from tests.support.s3 import BUCKET, free_port

SERVICES = ("s3", "gcs", "azure")
ACCOUNT, ACCOUNT_KEY = "dummyaccount", base64.b64encode(b"dummy account key").decode()
_REPOSITORY = Path(__file__).parents[2]


class Cloud(NamedTuple):
    service: str
    url: str
    server: object
    proxy: Proxy


def keep_clients_on_loopback():
    """No client may look for credentials on a metadata server, or find the user's own. Ranks inherit this."""
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_", "GCSFS_", "OSS_"))]:
        del os.environ[name]
    os.environ.update(NO_GCE_CHECK="true", DO_NOT_TRACK="1", FSSPEC_GS_TOKEN="anon", FSSPEC_GCS_TOKEN="anon")
    os.environ.update(GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false", AZURE_STORAGE_ANON="true")
    os.environ.update(STORAGE_EMULATOR_HOST="http://127.0.0.1:1")
    fsspec.config.set_conf_env(fsspec.config.conf)


def point_at(server, port, monkeypatch):
    for name, value in server.environment_for(port).items():
        monkeypatch.setenv(name, value)


def unfinished(server, url):
    """The files under the URL whose uploads have left parts, by the service's own client."""
    prefix = url.partition(f"://{BUCKET}/")[2] + "/"
    return sorted({key.removeprefix(prefix) for key in server.unfinished() if key.startswith(prefix)})


@dataclass(frozen=True)
class GcsServer:
    port: int

    def environment_for(self, port):
        return {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}

    def filesystem(self):
        options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{self.port}", "use_listings_cache": False}
        return fsspec.filesystem("gs", **options)

    def unfinished(self):
        names = self.filesystem().find(BUCKET)
        return [name.removeprefix(f"{BUCKET}/").rsplit(".", 2)[0] for name in names if name.endswith(".ckpt-part")]


@dataclass(frozen=True)
class AzureServer:
    port: int

    def connection_string(self, port=None, key=ACCOUNT_KEY):
        endpoint = f"http://127.0.0.1:{port or self.port}/{ACCOUNT}"
        return f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}"

    def environment_for(self, port):
        return {"AZURE_STORAGE_CONNECTION_STRING": self.connection_string(port), "no_proxy": "127.0.0.1"}

    def filesystem(self):
        return fsspec.filesystem("az", connection_string=self.connection_string(), use_listings_cache=False)

    def container(self):
        from azure.storage.blob import ContainerClient

        return ContainerClient.from_connection_string(self.connection_string(), BUCKET)

    def unfinished(self):
        with self.container() as container:
            every, whole = (
                {blob.name for blob in container.list_blobs(include=i)} for i in (["uncommittedblobs"], None)
            )
        return list(every - whole)


@contextlib.contextmanager
def serve_gcs(folder):
    port = free_port()
    with _running([sys.executable, Path(__file__).with_name("gcs_emulator.py"), str(port), BUCKET], port, folder):
        yield GcsServer(port)


@contextlib.contextmanager
def serve_azure(folder):
    azurite = shutil.which("azurite-blob", path=f"{_REPOSITORY}/.azurite/node_modules/.bin:{os.environ['PATH']}")
    if azurite is None and not os.environ.get("CI"):
        pytest.skip("needs Azurite: run `make azurite`, which needs npm")
    port = free_port()
    command = [azurite, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--blobKeepAliveTimeout", "600"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--silent", "--skipApiVersionCheck"]
    with _running(command, port, folder, AZURITE_ACCOUNTS=f"{ACCOUNT}:{ACCOUNT_KEY}"):
        with (server := AzureServer(port)).container() as container:
            container.create_container()
        yield server


@contextlib.contextmanager
def _running(command, port, folder, **variables):
    with open(folder / "server.log", "wb") as log:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not _listens(port):
            assert process.poll() is None and time.monotonic() < deadline, (folder / "server.log").read_text()
            time.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
