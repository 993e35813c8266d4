import json

from tests.cli.commands import complaint, run


def test_status_shows_what_a_server_holds_and_needs_its_token(serve, tmp_path):
    (tmp_path / "images/cats").mkdir(parents=True)
    (tmp_path / "images/cats/\x1b[31mred.jpg").write_text("not a picture")
    shapes = {"type": "Demo", "args": {"length": 10**6}}
    server = serve(
        {"datasets": {"shapes": shapes, "cats": {"type": "ImageFolder", "args": {"root": "images"}}}}, token="k"
    )
    server.request("GET", "/loaders/cats/batches/0")
    with server.client("shapes", rank=1, world_size=3, drop_last=True) as loader:
        batches = iter(loader)
        next(batches)
        text = run("status", server.url, "--token", "k").stdout
        found = json.loads(
            run("status", "--json", env={"DATASERVICE_URL": server.url, "DATASERVICE_TOKEN": "k"}).stdout
        )
    for expected in ("dataset shapes: 1,000,000 samples", "pool default: 2 workers", "not connected: rank 0, 2"):
        assert expected in text
    assert r"\x1b[31mred.jpg" in text
    assert "\x1b" not in text
    assert [(stream["loader"], stream["rank"]) for stream in found["streams"]] == [("shapes", 1)]
    assert "needs a token" in complaint("status", server.url)


def test_a_server_that_is_not_there_gets_one_line(unused_port):
    assert "cannot reach" in complaint("status", f"http://127.0.0.1:{unused_port}")
