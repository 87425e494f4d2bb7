import pytest

from ckpt.storage import open_storage


@pytest.fixture
def local_url(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture(params=["local"])
def storage(request):
    """An empty folder in each kind of store. To add one, name it here and give it a `<name>_url` fixture."""
    return open_storage(request.getfixturevalue(f"{request.param}_url"))
