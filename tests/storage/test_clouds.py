"""What S3, Cloud Storage and Azure have in common: parts, retries, lost replies and requests that lag."""

import logging
import os
import random
import threading
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import ckpt
from ckpt.core.errors import CheckpointError, StorageError
from ckpt.storage import open_storage
from ckpt.storage.objects import pace, parts, writes
from tests.support import clouds
from tests.support.clouds import unfinished
from tests.support.proxy import TRANSIENT_FAULTS
from tests.support.s3 import BUCKET
from tests.support.states import assert_same, noise

MIB = 1 << 20
TWO_PARTS = random.Random(0).randbytes(9 * MIB)
IMPATIENT = 5  # A request stalls after a fifth of the timeout.


def write(storage, name, content):
    with storage.create(name, len(content)) as writer:
        writer.write(memoryview(content))


def read(storage, name, size):
    buffer = bytearray(size)
    storage.read_into(name, 0, [memoryview(buffer)])
    return buffer


def is_part(request):
    is_sent = request.method in ("PUT", "POST") and "/compose" not in request.target
    return is_sent and any(sign in request.target for sign in ("partNumber=", "comp=block&", "ckpt-part"))


def is_range(request):
    return "range" in request.headers or "x-ms-range" in request.headers


@given(st.integers(0, 10_000 * (5 << 30)))
@example(10_000 * 5 * MIB + 1)
@example(10_000 * (5 << 30))
def test_parts_keep_to_the_limits_of_s3_and_to_the_memory_budget(size):
    part, buffers = writes.plan_parts(open_storage("s3://bucket")._bucket, size)

    assert 5 * MIB <= part <= 5 << 30
    assert size <= 10_000 * part
    assert buffers * part <= 256 * MIB or buffers == 1


def test_a_save_and_a_load_have_32_requests_in_flight_and_never_more(cloud):
    """Each request is held until 32 have come. More than 32 parts make Cloud Storage compose in two levels."""
    state, full, early = {"w": torch.arange(33 * 5 * MIB // 8)}, threading.Event(), []

    def hold(request):
        if is_part(request) or (is_range(request) and not is_short(request)):
            early.extend([] if full.is_set() else [request])
            if len(early) == 32:
                threading.Timer(0.2, full.set).start()
            return None if full.wait(60) else "403"
        return None

    def is_short(request):
        first, last = map(int, (request.headers.get("range") or request.headers["x-ms-range"])[6:].split("-"))
        return last - first < 10_000

    cloud.proxy.fault = hold
    ckpt.save(state, cloud.url)
    assert len(early) == 32 and unfinished(cloud.server, cloud.url) == []
    full.clear(), early.clear()

    assert torch.equal(ckpt.read(cloud.url)["w"], state["w"])
    assert len(early) == 32


def test_part_size_and_concurrency_can_be_set(cloud):
    write(open_storage(cloud.url, {"part_size": 6 * MIB, "concurrency": 1}), "a", TWO_PARTS * 2)

    sent = list(filter(is_part, cloud.proxy.requests))
    assert [int(request.headers["content-length"]) for request in sent] == [6 * MIB] * 3
    assert len({request.client_port for request in sent}) == 1


@pytest.mark.parametrize("options", [{"part_size": 8}, {"part_size": "8MB"}, {"concurrency": 0}, {"concurrency": True}])
def test_a_setting_out_of_range_is_refused_by_name(options):
    with pytest.raises(CheckpointError, match=f"{next(iter(options))} in storage_options must be an int from"):
        open_storage("s3://bucket/run", options)


def test_a_part_that_hangs_holds_up_no_other(s3_url, s3_proxy):
    last_has_come = threading.Event()

    def hold_the_first(request):
        if "partNumber=4" in request.target:
            last_has_come.set()
        return None if "partNumber=1" not in request.target or last_has_come.wait(60) else "403"

    s3_proxy.fault = hold_the_first
    write(storage := open_storage(s3_url, {"concurrency": 2}), "a", TWO_PARTS * 2)

    assert storage.get("a") == TWO_PARTS * 2


def test_a_request_that_lags_is_made_again_while_it_still_runs(cloud, caplog):
    """With a stall of 30 s, a retry would show in the log."""
    storage, content = open_storage(cloud.url), TWO_PARTS * 3

    with caplog.at_level(logging.DEBUG, "ckpt"):
        pending = cloud.proxy.spoil("stall", is_part)
        write(storage, "a", content)
        assert not pending
        pending = cloud.proxy.spoil("stalled body", is_range)
        assert read(storage, "a", len(content)) == content

    assert not pending and "Try 1" not in caplog.text
    assert unfinished(cloud.server, cloud.url) == []


def test_twins_that_lose_make_later_ones_wait_longer_but_never_for_good():
    def lags_after(seconds):
        return own.lags(pace.Progress(MIB, began=now - seconds))

    own, now = pace.Pace(4), 100.0
    for _ in range(3):
        own.note(pace.Progress(MIB, MIB, began=now - 0.1, ended=now))

    with mock.patch.object(pace, "time", mock.Mock(monotonic=lambda: now)):
        assert lags_after(0.3)
        own.note_race(has_paid=False)
        assert not lags_after(0.3) and lags_after(0.6)
        own.note_race(has_paid=True)
        assert lags_after(0.3)
        for _ in range(100):
            own.note_race(has_paid=False)
        assert not lags_after(1.9) and lags_after(2.1)


def test_an_async_save_sends_straight_from_its_snapshot(s3_url):
    state = {"large": noise(3 * MIB), "tiny": noise(5), "odd": noise(100_001), "step": 3}

    with mock.patch.object(parts, "copy_bytes", wraps=parts.copy_bytes) as copy:
        ckpt.async_save(state, s3_url).result()

    assert sum(len(call.args[1]) for call in copy.call_args_list) < 10_000
    assert_same(ckpt.read(s3_url), state)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 150_000)), max_size=12), st.integers(1, 3))
def test_what_is_lent_and_what_is_written_arrive_in_order(pieces, buffers):
    content, sent, start = random.Random(0).randbytes(sum(size for _, size in pieces)), {}, 0

    with parts.PartWriter(
        lambda n, data: sent.update({n: b"".join(data)}), len(content), 100_000, 2, buffers
    ) as writer:
        for is_lent, size in pieces:
            (writer.lend if is_lent else writer.write)(memoryview(content)[start : (start := start + size)])

    assert b"".join(sent[number] for number in sorted(sent)) == content
    assert all(len(sent[number]) == 100_000 for number in range(1, len(sent)))


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS)
def test_every_kind_of_request_outlasts_a_fault(cloud, fault):
    if fault == "400 timeout" and cloud.service != "s3":
        fault = "408"
    options = {"config_kwargs": {"read_timeout": 0.5}} if cloud.service == "s3" else {}
    storage, seen = open_storage(cloud.url, options, IMPATIENT if fault == "stall" else 60), set()

    def first_of_its_kind(request):
        path, _, query = request.target.partition("?")
        names = sorted(q.partition("=")[0] for q in query.split("&"))
        kind = request.method, is_range(request), is_part(request), path.endswith("compose"), *names
        return None if kind in seen else seen.add(kind) or fault

    cloud.proxy.fault = first_of_its_kind
    storage.put("small", b"content")
    write(storage, "large", TWO_PARTS)

    assert storage.get("small") == b"content"
    assert read(storage, "large", len(TWO_PARTS)) == TWO_PARTS
    storage.delete(["small"])
    assert list(storage.files()) == ["large"]
    assert unfinished(cloud.server, cloud.url) == []
    assert len(seen) >= (8 if cloud.service == "s3" else 7)


def test_a_body_that_stalls_halfway_is_fetched_again(cloud):
    storage = open_storage(cloud.url, timeout=IMPATIENT)
    storage.put("a", TWO_PARTS)
    pending = cloud.proxy.spoil("stalled body")

    assert read(storage, "a", len(TWO_PARTS)) == TWO_PARTS
    assert not pending


def test_retries_back_off_and_end_at_the_deadline(cloud):
    open_storage(cloud.url).files()  # On a busy machine, making the first client can outlast the deadline.
    cloud.proxy.requests.clear()
    cloud.proxy.fault = lambda request: "503"

    with pytest.raises(StorageError, match=rf"Gave up on {cloud.url}/a at {cloud.proxy.endpoint}.* (SlowDown|503)"):
        open_storage(cloud.url, timeout=2).get("a")

    assert 2 <= len(cloud.proxy.requests) <= 9


@pytest.mark.parametrize("fault", ["403", "503", "404 page", "reset"])
def test_a_failure_is_never_taken_for_absence(cloud, fault):
    storage = open_storage(cloud.url, timeout=0.4)
    cloud.proxy.fault = lambda request: fault

    for call in (storage.files, storage.folders, lambda: storage.get("a"), lambda: read(storage, "a", 1)):
        with pytest.raises(StorageError):
            call()


def test_a_page_that_is_not_a_listing_is_not_an_empty_one(cloud):
    cloud.proxy.fault = lambda request: "200 page"

    with pytest.raises(StorageError, match="not a listing"):
        open_storage(cloud.url, timeout=1).folders()


def test_an_exclusive_put_whose_reply_was_lost_knows_whether_it_won(cloud):
    storage = open_storage(cloud.url)
    cloud.proxy.spoil("lost reply")
    storage.put("claim", b"the same bytes", exclusive=True)

    cloud.proxy.spoil("lost reply")
    with pytest.raises(FileExistsError):
        storage.put("claim", b"the same bytes", exclusive=True)


def test_a_connection_outlives_the_call_and_a_fork(cloud):
    storage = open_storage(cloud.url)
    storage.put("parent", b"1")
    if not (child := os.fork()):
        try:
            storage.put("child", b"2")
        finally:
            os._exit(0)
    os.waitpid(child, 0)

    assert open_storage(cloud.url, timeout=30).get("child") == b"2"
    ports = [request.client_port for request in cloud.proxy.requests]
    assert ports[1] != ports[0]
    assert ports[2] == ports[0]


@pytest.mark.parametrize("replacing", [False, True])
def test_a_repeated_commit_does_not_undo_a_later_one(cloud, replacing):
    storage, puts = open_storage(cloud.url), []
    if replacing:
        storage.put("manifest.json", b"earlier")

    def rival_commits_before_the_retry(request):
        if request.method in ("PUT", "POST") and request.headers["content-length"] == "4":
            puts.append(request)
            if len(puts) == 1:
                return "lost reply"
            storage.put("manifest.json", b"later")
        return None

    cloud.proxy.fault = rival_commits_before_the_retry
    storage.publish("manifest.json", b"ours")

    assert storage.get("manifest.json") == b"later" and len(puts) == 2


def test_an_upload_is_aborted_when_a_part_or_its_source_fails(cloud):
    storage = open_storage(cloud.url)
    cloud.proxy.spoil("405", is_part)
    with pytest.raises(StorageError, match=r"MethodNotAllowed|405"):
        write(storage, "a", TWO_PARTS)

    with pytest.raises(KeyboardInterrupt), storage.create("b", 30 * MIB) as writer:
        writer.write(memoryview(TWO_PARTS))
        while unfinished(cloud.server, cloud.url) != ["b"]:
            assert storage.files() == {}
        cloud.proxy.spoil("503", is_part, times=10_000)  # The interrupt must not wait for these retries.
        writer.write(memoryview(TWO_PARTS))
        raise KeyboardInterrupt

    assert (unfinished(cloud.server, cloud.url), storage.files()) == ([], {})


def test_a_missing_bucket_is_not_an_empty_run(cloud):
    storage = open_storage(cloud.url.replace(BUCKET, "misspelt"))

    for call in (storage.folders, lambda: storage.get("a"), lambda: storage.put("a", b"1")):
        with pytest.raises(StorageError, match="Create the bucket 'misspelt'"):
            call()


@pytest.mark.parametrize("service", ["gcs", "azure"])
def test_the_services_own_file_system_reads_and_writes_the_same_files(service, request):
    """It is what a URL meant in the first release."""
    url, server = (request.getfixturevalue(f"{service}_{part}") for part in ("url", "server"))
    state = {"w": noise(2 * MIB), "step": 1}

    ckpt.save(state, f"{url}/theirs", storage_options={"through_fsspec": True})
    ckpt.save(state, f"{url}/ours")

    assert_same(ckpt.read(f"{url}/theirs"), state)
    server.filesystem().invalidate_cache()
    assert server.filesystem().cat_file(f"{url}/ours/manifest.json") == open_storage(url).get("ours/manifest.json")
    assert_same(ckpt.read(f"{url}/ours", storage_options={"through_fsspec": True}), state)


def test_gcsfs_options_give_the_endpoint_the_token_and_the_payer(gcs_url, gcs_server, monkeypatch):
    from google.oauth2.credentials import Credentials

    from tests.support.proxy import proxy_to

    with proxy_to(gcs_server.port) as proxy:
        options = {"endpoint_url": proxy.endpoint, "token": Credentials("dummy"), "requester_pays": "lab"}
        open_storage(gcs_url.replace("gs://", "gcs://"), options).put("a", b"1")

    [request] = proxy.requests
    assert request.headers["authorization"] == "Bearer dummy" and request.target.endswith("&userProject=lab")
    assert open_storage(gcs_url).get("a") == b"1"


def test_adlfs_options_give_a_key_or_a_signature_and_a_wrong_one_is_named_but_not_shown(azure_url, azure_server):
    from azure.storage.blob import generate_container_sas

    expiry = datetime.now(UTC) + timedelta(hours=1)
    signature = generate_container_sas(clouds.ACCOUNT, BUCKET, clouds.ACCOUNT_KEY, permission="racwdl", expiry=expiry)
    signed = f"BlobEndpoint=http://127.0.0.1:{azure_server.port}/{clouds.ACCOUNT};SharedAccessSignature={signature}"
    long_url = azure_url.replace(f"az://{BUCKET}", f"abfss://{BUCKET}@{clouds.ACCOUNT}.dfs.core.windows.net")

    write(open_storage(long_url, {"connection_string": signed}), "a", TWO_PARTS)

    assert open_storage(azure_url).get("a") == TWO_PARTS
    with pytest.raises(StorageError, match="Check the credentials") as caught:
        open_storage(azure_url, {"connection_string": azure_server.connection_string(key="c3RvbGVu")}).files()
    assert "c3RvbGVu" not in str(caught.value)


def test_a_key_file_that_is_missing_is_not_sent_as_a_token(gcs_url, tmp_path, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")

    with pytest.raises(CheckpointError, match="key file's path, but there is no such file"):
        open_storage(gcs_url, {"token": str(tmp_path / "key.json")}).files()
