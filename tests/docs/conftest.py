"""The page that a test follows."""

import pytest

from tests.support.pages import Page, snippets


@pytest.fixture
def page(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    store = ()
    if any("s3://" in text for _, _, text in snippets(request.param)):
        store = request.getfixturevalue("s3_url"), request.getfixturevalue("s3_server").endpoint
    page = Page(request.param, *store)
    yield page
    page.assert_all_ran()
