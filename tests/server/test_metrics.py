import json

from prometheus_client.parser import text_string_to_metric_families

from tests.batches import AUGMENT, copy_user_code, user
from tests.servers import eventually


def scrape(server):
    reply = server.request("GET", "/metrics")
    assert reply.headers["content-type"].startswith("text/plain")
    samples = [sample for family in text_string_to_metric_families(reply.text) for sample in family.samples]
    assert all(sample.name.startswith("dataservice_") for sample in samples)
    return {(sample.name.removeprefix("dataservice_"), *sample.labels.values()): sample.value for sample in samples}


def test_counters_include_open_streams_and_never_go_down(serve, photos, tmp_path):
    copy_user_code(tmp_path)
    datasets = {"photos": {"type": "ImageFolder", "args": {"root": photos}}}
    datasets["bad"] = user("Faulty", length=4, bad=[1], how="raise")
    server = serve({"datasets": datasets}, token="secret")
    assert server.request("GET", "/metrics", headers={"Authorization": ""}).status_code == 401
    scrapes = [scrape(server)]
    with server.client("photos", batch_size=10, transforms=AUGMENT, transport="http") as loader:
        for _ in range(2):
            list(loader)
            scrapes.append(scrape(server))
    eventually(lambda: not server.get("/streams"))
    server.request("GET", "/loaders/bad/batches/1")
    scrapes.append(scrape(server))

    before, first, second, after = scrapes
    assert before["samples_total",] == 0
    assert first["samples_total",] >= 50
    assert second["batches_total",] >= 10
    assert second["cache_hits_total",] > 0
    assert second["worker_seconds_total", "decode"] > 0
    assert [each["streams", "http"] for each in scrapes] == [0, 1, 1, 0]
    assert (after["failed_samples_total",], after["workers", "default"], after["datasets", "ready"]) == (1, 2, 2)
    assert before.keys() == after.keys(), "use adds no series"
    for name in (name for name in after if name[0].endswith("_total")):
        values = [each[name] for each in scrapes]
        assert values == sorted(values), name

    entries = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    assert [(entry["level"], entry["dataset"], entry["index"]) for entry in entries] == [("warning", "bad", 1)]
