"""What is particular to S3: parts, pages, retries and lost replies."""

import logging
import threading
import time

import pytest
import torch

import ckpt
from ckpt.core.errors import CheckpointError, StorageError
from ckpt.storage import open_storage
from ckpt.storage.s3 import S3Storage, bucket
from ckpt.strategies import folder
from tests.storage.test_clouds import MIB, TWO_PARTS, is_part, write
from tests.support import s3
from tests.support.clouds import unfinished


def prefix_of(url):
    return url.removeprefix(f"s3://{s3.BUCKET}/") + "/"


def is_completion(request):
    return request.method == "POST" and "uploadId=" in request.target


def test_a_file_beyond_the_limits_is_refused_before_any_request(s3_url, s3_proxy):
    with pytest.raises(StorageError, match="too large"), open_storage(s3_url).create("a", 10_000 * (5 << 30) + 1):
        pass

    assert s3_proxy.requests == []


def test_parts_travel_at_once_and_are_not_hashed_again(s3_url, s3_proxy):
    all_three = threading.Barrier(3)
    s3_proxy.fault = lambda request: None if not is_part(request) or all_three.wait(20) >= 0 else "403"

    write(open_storage(s3_url), "a", TWO_PARTS + bytes(2 * MIB))

    parts = [request.headers for request in s3_proxy.requests if is_part(request)]
    assert [headers["x-amz-content-sha256"] for headers in parts] == ["UNSIGNED-PAYLOAD"] * 3
    assert not [name for headers in parts for name in headers if "checksum" in name or "md5" in name]


def test_listing_and_deleting_go_past_a_thousand_keys(s3_url, s3_server):
    storage, client, names = open_storage(s3_url), s3_server.client(), {f"{index:04}" for index in range(1003)}
    for name in [*names, "z/inner", "placeholder/", ""]:
        client.put_object(Bucket=s3.BUCKET, Key=prefix_of(s3_url) + name)

    assert storage.files().keys() == names
    assert storage.folders() == ["placeholder", "z"]
    assert storage.walk().keys() == names | {"z/inner"}
    storage.delete(names)
    assert storage.files() == {}


@pytest.mark.parametrize("fault", ["error in a 200", "200 page"])
def test_a_completion_is_not_believed_for_its_status_alone(s3_url, s3_proxy, fault):
    storage, pending = open_storage(s3_url), s3_proxy.spoil(fault, is_completion)

    write(storage, "a", TWO_PARTS)

    assert storage.get("a") == TWO_PARTS
    assert not pending


def test_a_sweep_aborts_the_uploads_of_dead_attempts_only(s3_url, s3_server, monkeypatch):
    storage, dead = open_storage(s3_url), "a" * 12
    others = ["arrays2/0", f"rank0-{'b' * 12}.safetensors"]
    folder.Marker(owns=("arrays",)).write(storage, folder.marker_name(dead))
    for name in [f"rank0-{dead}.safetensors", "arrays/0", *others]:
        s3_server.client().create_multipart_upload(Bucket=s3.BUCKET, Key=prefix_of(s3_url) + name)

    folder.leftovers(storage).delete()
    assert len(unfinished(s3_server, s3_url)) == 4
    monkeypatch.setattr(folder, "MARKER_LIFETIME", -60)
    folder.leftovers(storage).delete()

    assert (unfinished(s3_server, s3_url), storage.files()) == (others, {})


def test_deletes_come_in_batches_that_old_servers_accept(s3_url, s3_proxy, monkeypatch):
    monkeypatch.setattr(bucket, "_KEYS_PER_DELETE", 2)

    open_storage(s3_url).delete("abc")

    assert ["content-md5" in request.headers for request in s3_proxy.requests] == [True, True]


def test_options_and_a_login_in_the_url_take_the_place_of_the_environment(s3_url, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the secret")
    extra = {"s3_additional_kwargs": {"Metadata": {"team": "vision"}}}
    by_option = open_storage(s3_url, {"key": s3.KEY, "secret": s3.SECRET, **extra})
    by_login = open_storage(s3_url.replace("s3://", f"s3://{s3.KEY}:{s3.SECRET}@") + "/")

    write(by_option, "a", TWO_PARTS)

    assert by_login.url == s3_url
    assert by_login.files()["a"].modified == pytest.approx(time.time(), abs=300)
    metadata = s3_server.client().head_object(Bucket=s3.BUCKET, Key=prefix_of(s3_url) + "a")["Metadata"]
    assert "vision" in metadata.values()


def test_botocores_checksums_can_be_turned_on(s3_url, s3_proxy):
    storage = open_storage(s3_url, {"config_kwargs": {"request_checksum_calculation": "when_supported"}})

    write(storage, "a", TWO_PARTS)

    assert storage.get("a") == TWO_PARTS
    assert all("x-amz-checksum-crc32" in request.headers for request in s3_proxy.requests if is_part(request))


def test_credentials_reach_neither_an_error_nor_a_debug_log(s3_url, s3_proxy, caplog):
    options = {"key": "the-key-id", "secret": "the-secret-key", "token": "the-session-token"}
    s3_proxy.fault = lambda request: "503" if len(s3_proxy.requests) < 2 else "403"

    with caplog.at_level(logging.DEBUG), pytest.raises(StorageError, match="AccessDenied") as caught:
        open_storage(s3_url, options).put("a", b"1")

    assert "SlowDown" in caplog.text
    assert [value for value in options.values() if value in f"{caught.value} {caplog.text}"] == []
    assert caught.value.__context__ is None


@pytest.mark.parametrize("url", ["s3://", "s3:///run", "s3:/bucket/run"])
def test_a_url_without_a_bucket_is_refused(url):
    with pytest.raises(CheckpointError, match="URL"):
        open_storage(url)


def test_a_key_that_ends_in_a_newline_is_refused_without_retries(s3_url):
    storage = open_storage(s3_url, {"key": "dummy\n", "secret": "dummy"}, 5)

    with pytest.raises(StorageError, match=r"^A request for .* ends in a newline"):
        storage.files()


def test_a_server_that_refuses_a_matching_etag_still_gets_the_commit(s3_url, s3_proxy):
    def like_ceph(request):
        if request.method == "PUT" and request.target.endswith("manifest.json"):
            return "412" if "if-match" in request.headers else faults.pop() if faults else None
        return None

    ckpt.save({"step": 1}, s3_url)
    faults, s3_proxy.fault = ["503"], like_ceph
    ckpt.save({"step": 2}, s3_url)

    assert not faults and ckpt.read(s3_url) == {"step": 2}


def test_a_commit_that_does_not_stand_deletes_nothing(s3_url, monkeypatch):
    ckpt.save({"w": torch.ones(3)}, s3_url)
    monkeypatch.setattr(S3Storage, "publish", lambda *_: None)

    with pytest.raises(StorageError, match="not committed"):
        ckpt.save({"w": torch.zeros(3)}, s3_url)

    assert torch.equal(ckpt.read(s3_url)["w"], torch.ones(3))


@pytest.mark.parametrize("first", ["expired", "missing"])
def test_credentials_are_looked_up_again(s3_url, s3_proxy, monkeypatch, tmp_path, first):
    def write_keys(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={s3.SECRET}\n")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    if first == "expired":
        write_keys("lapsed")
    s3_proxy.fault = lambda request: "expired" if "lapsed" in request.headers["authorization"] else None
    storage = open_storage(s3_url)
    with pytest.raises(StorageError, match="Check the credentials"):
        storage.put("a", b"1")

    write_keys(s3.KEY)
    storage = open_storage(s3_url)  # The same client, without the haste that follows a request that gave up.
    storage.put("a", b"2")
    s3_proxy.spoil("expired", times=3)
    assert storage.get("a") == b"2"


@pytest.mark.parametrize("refusal", ["501", "405"])
def test_a_server_without_batch_delete_still_frees_old_steps(s3_url, s3_proxy, refusal, caplog):
    s3_proxy.fault = lambda request: refusal if request.target.endswith("?delete") else None

    with ckpt.CheckpointManager(torch.nn.Linear(2, 2), root=s3_url, keep_last=1) as manager:
        for step in (1, 2, 3):
            manager.save(step)

    assert open_storage(s3_url).folders() == ["history", "step_00000003"]
    assert sum(request.target.endswith("?delete") for request in s3_proxy.requests) <= 2
    assert caplog.text == ""


def test_a_part_that_has_landed_twice_under_two_etags_is_still_joined(s3_url, monkeypatch):
    noted, note = [], bucket.S3Upload.note

    def first_is_stale(upload, number, reply):
        note(upload, number, reply if noted else {"ETag": f'"{"0" * 32}"'})
        noted.append(number)

    monkeypatch.setattr(bucket.S3Upload, "note", first_is_stale)
    write(storage := open_storage(s3_url), "a", TWO_PARTS)

    assert storage.get("a") == TWO_PARTS


def test_a_defect_in_the_client_is_reported_at_once_and_not_taken_for_an_outage(s3_url):
    tries = []

    def broken(address):
        tries.append(address)
        raise AttributeError("this Python lacks it")

    storage = open_storage(s3_url, {"config_kwargs": {"connector_args": {"socket_factory": broken}}}, timeout=5)
    with pytest.raises(StorageError, match="this Python lacks it"):
        storage.get("a")

    assert len(tries) == 1
