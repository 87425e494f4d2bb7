"""An S3 server on loopback: MinIO, or moto's where there is none."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUCKET = "checkpoints"
KEY, SECRET = "dummy-access-key", "dummy/secret+key"


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    authority: str = ""
    """The file of the certificate that has signed the server's, if it speaks TLS."""

    @property
    def endpoint(self) -> str:
        return f"{'https' if self.authority else 'http'}://127.0.0.1:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        """Leads every AWS client here, whatever the user's own files say."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
            **({"AWS_CA_BUNDLE": self.authority} if self.authority else {}),
        }

    def environment_for(self, port: int) -> dict[str, str]:
        return self.environment | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}

    def unfinished(self) -> list[str]:
        return [upload["Key"] for upload in self.client().list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])]

    def client(self) -> Any:
        """Plain botocore, to look at the bucket without going through ckpt."""
        import botocore.config  # Not at the top, since tests/gpu runs without it.
        import botocore.session

        config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}, read_timeout=30)
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, config=config, verify=self.authority or None, **keys
        )


def inherited_settings() -> list[str]:
    """The variables that could lead a client to a real account."""
    return [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]


def free_port() -> int:
    """One below the range that Linux hands out, where a rank's connection could take it before the server does."""
    while True:
        port = 20000 + secrets.randbelow(12000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _certify(folder: Path) -> str:
    import trustme

    folder.mkdir()
    own = (authority := trustme.CA()).issue_cert("127.0.0.1")
    own.cert_chain_pems[0].write_to_path(folder / "public.crt")
    own.private_key_pem.write_to_path(folder / "private.key")
    authority.cert_pem.write_to_path(path := str(folder / "authority.pem"))
    return path


@contextlib.contextmanager
def serve(folder: Path, has_tls: bool = False) -> Iterator[Server]:
    """Run a server that has the empty bucket `BUCKET`, with its data and its log in `folder`."""
    import botocore.exceptions

    minio = shutil.which("minio")
    if minio is None and os.environ.get("CI"):
        raise RuntimeError("CI must test against MinIO, and there is no minio on PATH")
    port, authority = free_port(), _certify(folder / "certs") if has_tls else ""
    if minio:
        command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        command += ["--certs-dir", str(folder / "certs"), str(folder / "data")]
    else:
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    with open(folder / "server.log", "wb") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        server = Server(port, process.pid, authority)
        client, deadline = server.client(), time.monotonic() + 60
        while True:
            try:
                client.create_bucket(Bucket=BUCKET)
                break
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The server did not start: {(folder / 'server.log').read_text()}") from error
                time.sleep(0.05)
        yield server
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder / "data", ignore_errors=True)
