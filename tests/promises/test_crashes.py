"""Stop each kind of job at each of its storage operations in turn."""

from collections import Counter

import pytest

from tests.support.crash_jobs import BACKENDS, CRASHES
from tests.support.s3 import BUCKET
from tests.support.stops import stopping
from tests.support.stress import STRESS, dice_for


def stop_everywhere(name, make, root, local, samples):
    """Return the operations of the whole job."""

    def trial(stop):
        crash = make(f"{root}/{stop}", local / str(stop))
        crash.prepare()
        with stopping(lambda operations: len(operations) == stop) as operations:
            crash.run()
        try:
            return operations, "old" if crash.check() == crash.old else "new"
        except Exception as error:
            error.add_note(f"Stopped at the last of {operations}")
            raise

    operations, _ = trial(0)
    stops = range(1, len(operations) + 1)
    resumed = Counter(trial(stop)[1] for stop in (stops if STRESS else dice_for(name).sample(stops, samples)))
    if STRESS:
        print(f"\ncrashes, {name}: {resumed.total()} stops; resumed {dict(resumed)}")
    return operations


@pytest.mark.parametrize("name", CRASHES)
def test_a_job_that_stops_anywhere_on_a_disk_loses_nothing_and_blocks_nothing(name, tmp_path):
    stop_everywhere(f"disk, {name}", CRASHES[name], tmp_path / "run", tmp_path / "local", samples=3)


@pytest.mark.parametrize("name", CRASHES if STRESS else ["overwrite-reuse", "gc-zarr", "upload-safetensors"])
def test_a_job_that_stops_anywhere_on_s3_loses_nothing_and_blocks_nothing(name, s3_url, tmp_path):
    stop_everywhere(f"S3, {name}", CRASHES[name], s3_url, tmp_path, samples=2)


@pytest.mark.parametrize("backend", [b for b in BACKENDS if b != "zarr"] if STRESS else ["safetensors"])
def test_a_job_that_stops_amid_an_upload_in_parts_leaves_none_open(backend, s3_server, s3_url, tmp_path):
    def make(root, local):
        return CRASHES[f"first save-{backend}"](root, local, width=9 << 16)

    operations = stop_everywhere(f"S3, in parts-{backend}", make, s3_url, tmp_path, samples=2)
    assert any(operation.startswith("upload_part") for operation in operations)
    uploads = s3_server.client().list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
    assert not [upload["Key"] for upload in uploads if f"s3://{BUCKET}/{upload['Key']}".startswith(s3_url)]
