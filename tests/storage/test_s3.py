"""What is particular to S3: parts, pages, retries and lost replies."""

import logging
import os
import random
import threading
import time

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import ckpt
from ckpt.core.errors import CheckpointError, StorageError
from ckpt.storage import open_storage
from ckpt.storage.s3 import storage as s3_storage
from ckpt.storage.s3 import upload
from ckpt.strategies import folder
from tests.support import s3
from tests.support.proxy import TRANSIENT_FAULTS

MIB = 1 << 20
TWO_PARTS = random.Random(0).randbytes(9 * MIB)
IMPATIENT = {"config_kwargs": {"read_timeout": 0.5}}


def write(storage, name, content):
    with storage.create(name, len(content)) as writer:
        writer.write(memoryview(content))


def read(storage, name, size):
    buffer = bytearray(size)
    storage.read_into(name, 0, [memoryview(buffer)])
    return buffer


def prefix_of(url):
    return url.removeprefix(f"s3://{s3.BUCKET}/") + "/"


def unfinished(server, url):
    keys = [entry["Key"] for entry in server.client().list_multipart_uploads(Bucket=s3.BUCKET).get("Uploads", [])]
    return sorted(key.removeprefix(prefix_of(url)) for key in keys if key.startswith(prefix_of(url)))


def is_part(request):
    return "partNumber=" in request.target


def is_completion(request):
    return request.method == "POST" and "uploadId=" in request.target


@given(st.integers(0, 10_000 * (5 << 30)))
@example(10_000 * 8 * MIB + 1)
@example(10_000 * (5 << 30))
def test_parts_keep_to_the_limits_of_s3_and_to_the_memory_budget(size):
    part, in_flight = upload.plan_parts(size)

    assert 5 * MIB <= part <= 5 << 30
    assert size <= 10_000 * part
    assert (in_flight + 1) * part <= 256 * MIB or in_flight == 0


def test_a_file_beyond_the_limits_is_refused_before_any_request(s3_url, s3_proxy):
    with pytest.raises(StorageError, match="too large"), open_storage(s3_url).create("a", 10_000 * (5 << 30) + 1):
        pass

    assert s3_proxy.requests == []


def test_parts_travel_at_once_and_are_not_hashed_again(s3_url, s3_proxy):
    all_three = threading.Barrier(3)
    s3_proxy.fault = lambda request: None if not is_part(request) or all_three.wait(20) >= 0 else "403"

    write(open_storage(s3_url), "a", TWO_PARTS * 2)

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


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS)
def test_every_kind_of_request_outlasts_a_fault(s3_url, s3_proxy, s3_server, fault):
    storage, seen = open_storage(s3_url, IMPATIENT), set()

    def first_of_its_kind(request):
        query = request.target.partition("?")[2]
        kind = request.method, "range" in request.headers, *sorted(q.partition("=")[0] for q in query.split("&"))
        return None if kind in seen else seen.add(kind) or fault

    s3_proxy.fault = first_of_its_kind
    storage.put("small", b"content")
    write(storage, "large", TWO_PARTS)

    assert storage.get("small") == b"content"
    assert read(storage, "large", len(TWO_PARTS)) == TWO_PARTS
    storage.delete(["small"])
    assert list(storage.files()) == ["large"]
    assert unfinished(s3_server, s3_url) == []
    assert len(seen) >= 8


def test_a_body_that_stalls_halfway_is_fetched_again(s3_url, s3_proxy):
    storage = open_storage(s3_url, IMPATIENT)
    storage.put("a", TWO_PARTS)
    pending = s3_proxy.spoil("stalled body")

    assert read(storage, "a", len(TWO_PARTS)) == TWO_PARTS
    assert not pending


@pytest.mark.parametrize("fault", ["error in a 200", "200 page"])
def test_a_completion_is_not_believed_for_its_status_alone(s3_url, s3_proxy, fault):
    storage, pending = open_storage(s3_url), s3_proxy.spoil(fault, is_completion)

    write(storage, "a", TWO_PARTS)

    assert storage.get("a") == TWO_PARTS
    assert not pending


def test_retries_back_off_and_end_at_the_deadline(s3_url, s3_proxy):
    open_storage(s3_url).files()  # On a busy machine, making the first client can outlast the deadline.
    s3_proxy.requests.clear()
    s3_proxy.fault = lambda request: "503"

    with pytest.raises(StorageError, match=rf"Gave up on {s3_url}/a at {s3_proxy.endpoint} .*SlowDown"):
        open_storage(s3_url, timeout=2).get("a")

    assert 2 <= len(s3_proxy.requests) <= 9


@pytest.mark.parametrize("fault", ["403", "503", "404 page", "reset"])
def test_a_failure_is_never_taken_for_absence(s3_url, s3_proxy, fault):
    storage = open_storage(s3_url, timeout=0.4)
    s3_proxy.fault = lambda request: fault

    for call in (storage.files, storage.folders, lambda: storage.get("a"), lambda: read(storage, "a", 1)):
        with pytest.raises(StorageError):
            call()


def test_a_page_that_is_not_a_listing_is_not_an_empty_one(s3_url, s3_proxy):
    s3_proxy.fault = lambda request: "200 page"

    with pytest.raises(StorageError, match="not a listing"):
        open_storage(s3_url, timeout=1).folders()


def test_an_exclusive_put_whose_reply_was_lost_knows_whether_it_won(s3_url, s3_proxy):
    storage = open_storage(s3_url)
    s3_proxy.spoil("lost reply")
    storage.put("claim", b"the same bytes", exclusive=True)

    s3_proxy.spoil("lost reply")
    with pytest.raises(FileExistsError):
        storage.put("claim", b"the same bytes", exclusive=True)


@pytest.mark.parametrize("replacing", [False, True])
def test_a_repeated_commit_does_not_undo_a_later_one(s3_url, s3_proxy, s3_server, replacing):
    storage, puts = open_storage(s3_url), []
    if replacing:
        storage.put("manifest.json", b"earlier")

    def rival_commits_before_the_retry(request):
        if request.method == "PUT":
            puts.append(request)
            if len(puts) == 1:
                return "lost reply"
            s3_server.client().put_object(Bucket=s3.BUCKET, Key=prefix_of(s3_url) + "manifest.json", Body=b"later")
        return None

    s3_proxy.fault = rival_commits_before_the_retry
    storage.publish("manifest.json", b"ours")

    assert storage.get("manifest.json") == b"later"


def test_an_upload_is_aborted_when_a_part_or_its_source_fails(s3_url, s3_proxy, s3_server):
    storage = open_storage(s3_url)
    s3_proxy.spoil("403", is_part)
    with pytest.raises(StorageError, match="AccessDenied"):
        write(storage, "a", TWO_PARTS)

    s3_proxy.spoil("503", is_part, times=10_000)  # The interrupt must not wait for these retries.
    with pytest.raises(KeyboardInterrupt), storage.create("b", 20 * MIB) as writer:
        writer.write(memoryview(TWO_PARTS))
        assert unfinished(s3_server, s3_url) == ["b"]
        raise KeyboardInterrupt

    assert (unfinished(s3_server, s3_url), storage.files()) == ([], {})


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
    monkeypatch.setattr(s3_storage, "_KEYS_PER_DELETE", 2)

    open_storage(s3_url).delete("abc")

    assert ["content-md5" in request.headers for request in s3_proxy.requests] == [True, True]


def test_a_connection_outlives_the_call_and_a_fork(s3_url, s3_proxy):
    storage = open_storage(s3_url)
    storage.put("parent", b"1")
    if not (child := os.fork()):
        try:
            storage.put("child", b"2")
        finally:
            os._exit(0)
    os.waitpid(child, 0)

    assert open_storage(s3_url, timeout=30).get("child") == b"2"
    ports = [request.client_port for request in s3_proxy.requests]
    assert ports[1] != ports[0]
    assert ports[2] == ports[0]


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
    monkeypatch.setattr(s3_storage.S3Storage, "publish", lambda *_: None)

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
