"""Stop each kind of job at each of its storage operations in turn."""

from collections import Counter

import pytest

from tests.support.clouds import SERVICES, unfinished
from tests.support.crash_jobs import BACKENDS, CRASHES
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


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("name", CRASHES if STRESS else ["overwrite-reuse", "gc-zarr", "upload-safetensors"])
def test_a_job_that_stops_anywhere_in_a_bucket_loses_nothing_and_blocks_nothing(name, service, request, tmp_path):
    url = request.getfixturevalue(f"{service}_url")
    stop_everywhere(f"{service}, {name}", CRASHES[name], url, tmp_path, samples=2 if service == "s3" else 1)


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("backend", [b for b in BACKENDS if b != "zarr"] if STRESS else ["safetensors"])
def test_a_job_that_stops_amid_an_upload_in_parts_leaves_none_open(backend, service, request, tmp_path):
    def make(root, local):
        return CRASHES[f"first save-{backend}"](root, local, width=9 << 16)

    url, server = (request.getfixturevalue(f"{service}_{part}") for part in ("url", "server"))
    operations = stop_everywhere(f"{service}, in parts-{backend}", make, url, tmp_path, samples=2)
    assert any(operation.startswith("upload_part") for operation in operations)
    assert unfinished(server, url) == []
