import shutil
from dataclasses import replace

import pytest

from tests.sources.stores import Seaweed, Site, s3_environment


@pytest.fixture
def request_context(context, tmp_path):
    """The context of a request to a server whose one data root is `tmp_path/root`."""
    (tmp_path / "root").mkdir()
    return replace(context, trusted=False, roots=(str(tmp_path / "root"),))


@pytest.fixture
def sites(tmp_path):
    """Starts web servers of `tmp_path`."""
    started = []
    yield lambda: started.append(Site(tmp_path)) or started[-1]
    for site in started:
        site.shutdown()
        site.server_close()


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    if not (program := shutil.which("weed")):
        pytest.skip("SeaweedFS (`weed`) is not on PATH; `make test` installs it")
    running = Seaweed(tmp_path_factory.mktemp("seaweed"), program)
    yield running
    running.stop()


@pytest.fixture
def s3(seaweed, monkeypatch):
    for name, value in s3_environment(seaweed.endpoint).items():
        monkeypatch.setenv(name, value)
    return seaweed
