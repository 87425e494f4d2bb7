"""The code of the page on storage runs as written."""

import ckpt
from tests.docs.given import Given, runs
from tests.support.states import assert_same


@runs("docs/storage.md")
def test_storage(page):
    job = Given()
    page.run("s3://", **job.names, state={"model": job.model})
    assert_same(ckpt.read(f"{page.bucket}/run/final"), {"model": job.weights})
