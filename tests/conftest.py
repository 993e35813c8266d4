import os
import socket
from pathlib import Path

import pytest

from dataservice.config.context import Context
from tests.batches import AUGMENT, copy_user_code, user, write_photos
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


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of 50 JPEGs."""
    root = tmp_path_factory.mktemp("photos")
    write_photos(root, 50)
    return root


@pytest.fixture(scope="session")
def lab(tmp_path_factory, photos):
    """A shared server with three workers, photos, and users' own code."""
    folder = tmp_path_factory.mktemp("lab")
    copy_user_code(folder)
    datasets = {
        "photos": {"type": "ImageFolder", "args": {"root": photos}},
        **{f"n{length}": user("Numbers", length=length) for length in (0, 1, 3, 21, 101)},
        "wide": user("Numbers", length=64, width=1 << 15),
        "billion": user("Numbers", length=10**9),
        "draws": user("Draws", length=24, seconds=0.001),
        "structured": user("Structured", length=4),
        "summed": user("Summed", length=6),
        "counting": user("Counting", length=21),
        "breaking": user("Counting", length=50, fails_at=30),
        "raising": user("Faulty", length=40, bad=[17, 20, 21, 22, 23], how="raise"),
        "outage": user("Faulty", length=8, bad=[5], how="outage"),
    }
    names = ("Shuffling", "AddInPlace", "as_list", "stack_images", "broken", "unsendable", "double", "read_mark")
    config = {
        "datasets": datasets,
        "loaders": {"train": {"dataset": "photos", "batch_size": 8, "shuffle": True, "transforms": AUGMENT}},
        "components": {name: user(name) for name in (*names, "mark_worker")},
    }
    with Server(folder, config, workers=3) as running:
        yield running


@pytest.fixture
def unused_port():
    """A port that refuses connections, and stays ours meanwhile."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]
