import contextlib
import http.server
import json
import mmap
import os
import socket
import threading

import pytest
import trustme
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from dataservice.config.context import Context
from dataservice.server.service import Service
from dataservice.server.settings import Settings
from dataservice_client import (
    AccessDenied,
    ConfigError,
    DataLoaderClient,
    DataServiceError,
    SampleError,
    Unauthorized,
)
from tests.batches import AUGMENT, run, write_photos
from tests.reliability.proxy import Proxy
from tests.reliability.rigs import TRANSPORTS, hazard, with_code
from tests.servers import Server

ADMIN, READER = "admin-0123456789", "reader-0123456789"
SECRETS = (ADMIN, READER, "hunter2", "key-0123456789", "from-the-environment", "my-login")
every_transport = pytest.mark.parametrize("transport", TRANSPORTS)


@contextlib.contextmanager
def listener(redirect=None):
    """A web server on loopback that notes what it is asked, and perhaps redirects."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            asked.append(self.path)
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(307 if redirect else 404)
            self.send_header("Location", redirect.replace("http", "ws") if "upgrade" in self.headers else str(redirect))
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{web.server_port}", asked
        finally:
            web.shutdown()


@pytest.fixture(scope="module")
def forbidden():
    with listener() as found:
        yield found


@pytest.fixture(scope="module")
def vault(tmp_path_factory, photos, forbidden):
    """TLS and two tokens. Its data root holds its config, its key and its state directory."""
    top = tmp_path_factory.mktemp("vault")
    folder, authority = with_code(top / "root"), trustme.CA()
    authority.cert_pem.write_to_path(top / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    write_photos(top / "outside", 3)
    (top / "outside" / "rows.jsonl").write_text('{"a": 1}\n')
    careless = hazard("Careless", length=4, url="postgres://me:hunter2@db/x", api_key="key-0123456789")
    config = {
        "datasets": {"photos": {"type": "ImageFolder", "args": {"root": photos}}, "careless": careless},
        "loaders": {
            "train": {"dataset": "photos", "batch_size": 8, "shuffle": True, "transforms": AUGMENT},
            "mine": {"dataset": "careless", "transforms": [hazard("add", amount=1, login="my-login")]},
        },
    }
    with listener(forbidden[0] + "/rows.jsonl") as (allowed, _):
        flags = ["--tls-cert", folder / "tls.pem", "--read-token", READER, "--log-level", "debug"]
        flags += ["--data-root", folder, "--data-root", allowed + "/data"]
        with Server(folder, config, *flags, token=ADMIN, env={"SOME_SECRET": "from-the-environment"}) as server:
            server.ca_file, server.allowed = str(top / "ca.pem"), allowed
            yield server
    assert not [secret for secret in SECRETS if secret in server.log]


@every_transport
def test_tls_with_a_private_authority_gives_the_same_bytes_through_cuts(vault, rig, transport):
    calm = run(rig.client("train"))
    for offset in (10, 3000 if transport == "shared" else 100_000):
        with Proxy(vault) as proxy:
            proxy.fail_after(offset if transport != "shared" else 10)
            assert run(proxy.client("train", ca_file=vault.ca_file, token=READER, transport=transport)) == calm
            assert proxy.faults == 1


@every_transport
def test_what_retrying_cannot_fix_is_raised_at_once(vault, rig, transport, tmp_path):
    def attempt(url=vault.url, **options):
        list(DataLoaderClient(url, "train", **{"transport": transport, "token": READER, "timeout": 30, **options}))

    with pytest.raises(ConfigError, match=r"cannot trust.*ca_file"):
        attempt()
    with pytest.raises(ConfigError, match="cannot read certificates"):
        attempt(ca_file=str(tmp_path / "missing.pem"))
    with pytest.raises(ConfigError, match="does not speak TLS"):
        attempt(rig.url.replace("http", "https"))
    for token in (None, READER[:-1], ADMIN + "x"):
        with pytest.raises(Unauthorized):
            attempt(ca_file=vault.ca_file, token=token)


def test_every_route_needs_a_token_and_every_change_the_admins(vault):
    for path, methods in vault.get("/openapi.json")["paths"].items():
        target = path.replace("{name}", "photos").replace("{step}", "0").replace("{index}", "0")
        for method in methods.keys() if path not in ("/healthz", "/readyz", "/") else ():
            assert vault.request(method, target, headers={"Authorization": "Bearer"}).status_code == 401, target
            if method in ("put", "patch", "delete") or path.endswith("refresh"):
                assert vault.request(method, target, headers={"Authorization": f"Bearer {READER}"}).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Origin": "http://page.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_a_web_page_cannot_drive_a_server_that_has_no_token(rig, headers):
    assert rig.request("GET", "/datasets", headers=headers).status_code == 403
    assert rig.request("POST", "/stream/ticket", headers=headers).status_code == 403
    url = f"ws://{headers.get('Host', 'localhost')}/stream"
    others = {name: value for name, value in headers.items() if name != "Host"}
    with socket.create_connection(("127.0.0.1", rig.port)) as sock, pytest.raises(InvalidStatus, match="403"):
        connect(url, sock=sock, additional_headers=others).__enter__()


def test_the_operators_secrets_reach_no_client(vault):
    said = []
    for transport in TRANSPORTS:
        with pytest.raises(SampleError, match=r"postgres://me:\*\*\*@db/x refused") as caught:
            list(vault.client("careless", ca_file=vault.ca_file, transport=transport))
        said.append(str(caught.value))
    loader = vault.client("careless", ca_file=vault.ca_file, on_error="skip", batch_size=4)
    said += [str(loader.info.skipped) for _ in loader]
    paths = (
        "/loaders",
        "/loaders/mine",
        "/datasets",
        "/status",
        "/metrics",
        "/datasets/careless/samples/1",
        "/loaders/mine/batches/1",
    )
    said += [vault.request("GET", path).text for path in paths]
    assert not [secret for secret in SECRETS if secret in "".join(said)]
    assert vault.get("/loaders/train")["transforms"][0]["args"] == {"size": 48}


def test_no_request_reads_outside_the_roots_or_what_is_private_inside_them(vault, forbidden):
    root, outside = vault.folder, vault.folder.parent / "outside"
    (root / "link").symlink_to(outside)
    (root / "linked").mkdir()
    (root / "linked" / "a.jpg").symlink_to(next(outside.glob("*/*.jpg")))
    (root / ".state" / "rows.jsonl").write_text('{"a": 1}\n')
    for number, entry in enumerate(
        ["../outside/class0/0000.jpg", outside / "class0/0000.jpg", "link/class0/0000.jpg", forbidden[0] + "/a.jpg"]
    ):
        (root / f"list{number}.txt").write_text(f"{entry} 0\n")
    paths = [
        "../outside/rows.jsonl",
        f"{outside}/*.jsonl",
        "link/rows.jsonl",
        "*/rows.jsonl",
        "{..,x}/outside/rows.jsonl",
    ]
    paths += [".state/rows.jsonl", ".sta*/*.jsonl", "config.yaml", "tls.pem", f"file://{outside}/rows.jsonl"]
    paths += [
        f"{forbidden[0]}/rows.jsonl",
        *(f"{vault.allowed}/data/{rest}" for rest in ("../a.jsonl", "%2e%2e/a.jsonl", ".\t./a.jsonl")),
    ]
    specs = [{"type": "Jsonl", "args": {"path": path}} for path in paths]
    specs += [{"type": "ImageFolder", "args": {"root": path}} for path in ("..", "link", "linked")]
    specs += [{"type": "ListFile", "args": {"path": f"list{number}.txt", "root": "."}} for number in range(4)]
    specs += [{"type": "Concat", "args": {"datasets": [specs[0]]}}]
    for spec in specs:
        reply = vault.request("PUT", "/datasets/escape", json=spec)
        if reply.is_success:
            reply = vault.request("GET", "/datasets/escape/samples/0")
        assert "may not read" in reply.text or "matches no file" in reply.text, (spec, reply.text)
    redirected = vault.request(
        "PUT", "/datasets/escape", json={"type": "Jsonl", "args": {"path": f"{vault.allowed}/data/a.jsonl"}}
    )
    assert 400 <= redirected.status_code < 500
    with pytest.raises(AccessDenied):
        list(
            vault.client(
                "photos",
                ca_file=vault.ca_file,
                transforms=[{"type": "Tokenize", "args": {"tokenizer": str(outside / "rows.jsonl")}}],
            )
        )
    assert forbidden[1] == []


def test_a_root_above_everything_still_hides_the_servers_environment(tmp_path):
    context = Context(tmp_path / "state", trusted=False, roots=("/",))
    assert context.resolve(tmp_path / "data")
    with pytest.raises(AccessDenied):
        context.resolve("/proc/self/environ")


def test_a_root_inside_the_state_directory_is_refused_at_the_start(tmp_path):
    (tmp_path / ".state" / "data").mkdir(parents=True)
    with pytest.raises(ConfigError, match="lies in --state-dir"):
        Service(Settings(state_dir=tmp_path / ".state", data_roots=(str(tmp_path / ".state" / "data"),)))


@every_transport
def test_a_client_follows_no_redirect_and_no_proxy_variable_with_its_token(forbidden, transport, monkeypatch):
    for name in ("http_proxy", "ws_proxy", "all_proxy"):
        monkeypatch.setenv(name, forbidden[0])
    monkeypatch.setenv("no_proxy", "")
    with listener(forbidden[0] + "/stream") as (url, asked), pytest.raises(DataServiceError):
        list(DataLoaderClient(url, "demo", token=READER, transport=transport, timeout=5))
    assert (len(asked), forbidden[1]) == (1, [])


def memory_for(name, ticket):
    with socket.socket(socket.AF_UNIX) as sock, contextlib.suppress(ConnectionError):
        sock.connect("\0" + name)
        sock.sendall(f"{ticket}\n{json.dumps({'loader': 'photos'})}\n".encode())
        return socket.recv_fds(sock, 1, 1)[1]
    return []


def test_a_ticket_admits_once_to_memory_that_cannot_be_written(vault):
    offer = vault.request("POST", "/stream/ticket").json()
    assert memory_for(offer["socket"], "0" * 32) == []
    (fd,) = memory_for(offer["socket"], offer["ticket"])
    assert memory_for(offer["socket"], offer["ticket"]) == []
    for write in (lambda: os.pwrite(fd, b"x", 0), lambda: os.ftruncate(fd, 0), lambda: mmap.mmap(fd, 4096)):
        with pytest.raises(OSError):
            write()
    assert os.fstat(fd).st_mode & 0o777 == 0o400  # So no other user can open it anew, through /proc.
    os.close(fd)
