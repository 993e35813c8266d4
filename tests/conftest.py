import os
from pathlib import Path

import pytest

from dataservice.config.context import Context
from tests.servers import Server

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def real_data():
    """Public data sets in their original formats, where a copy lies beside the checkout."""
    if not (SHARED / "data").is_dir():
        pytest.skip("no public data beside the checkout")
    return SHARED / "data"


@pytest.fixture
def context(tmp_path, tmp_path_factory):
    """The context of an operator's config that lies in `tmp_path`."""
    return Context(state_dir=tmp_path_factory.mktemp("state"), base=tmp_path)


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """No test touches the user's own state directory."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("xdg"))


@pytest.fixture
def serve(tmp_path):
    """Starts servers that end with the test: `serve(config, *flags)`. A config that is a dict lies in `tmp_path`."""
    started = []

    def start(config=None, *flags, **details):
        started.append(Server(tmp_path, config, *flags, **details))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The demo, shared by tests that leave it as it was. Any test's `tmp_path`, and the public data, may be named."""
    roots = [tmp_path_factory.getbasetemp(), *([SHARED / "data"] if SHARED.is_dir() else [])]
    with Server(tmp_path_factory.mktemp("server"), None, *(f"--data-root={root}" for root in roots)) as running:
        yield running
