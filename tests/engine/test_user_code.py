import itertools
import os

import numpy as np
import pytest

from dataservice_client import AccessDenied, CollateError, ConfigError, SampleError
from tests.batches import AUGMENT, copy_user_code, in_rank_order, order, run, user
from tests.servers import eventually


def reads(folder):
    return (folder / "reads.txt").read_text().split()


@pytest.fixture
def serve_code(serve, tmp_path):
    copy_user_code(tmp_path)
    return serve


def test_draws_differ_for_every_sample_and_epoch_and_repeat_on_any_world_size(lab):
    def draws(world_size):
        loaders = [
            lab.client("draws", batch_size=12 // world_size, rank=r, world_size=world_size) for r in range(world_size)
        ]
        epochs = (
            [[list(zip(*batch.values(), strict=True)) for batch in loader] for loader in loaders] for _ in range(2)
        )
        return [pair for epoch in epochs for pair in in_rank_order(epoch)]

    assert draws(1) == draws(2)
    assert len(set(itertools.chain(*draws(1)))) == 2 * 2 * 24


@pytest.mark.parametrize("how", ["python", "numpy", "peek"])
def test_a_cheap_dataset_that_seldom_draws_still_gets_each_samples_own_seed(serve_code, how):
    server = serve_code({"datasets": {"s": user("Seldom", length=400, how=how)}}, workers=1)
    few, whole = (np.concatenate(list(server.client("s", batch_size=size))) for size in (8, 400))
    assert np.array_equal(few, whole)
    assert len(set(few[few > 0])) == 4


def test_torchs_generator_is_seeded_too_and_its_tensors_arrive(serve_code):
    server = serve_code({"datasets": {"t": user("TorchDraws", length=8)}})
    (whole,), halves = list(server.client("t", batch_size=8)), list(server.client("t", batch_size=4))
    assert np.array_equal(whole["torch"], np.concatenate([half["torch"] for half in halves]))
    assert len(set(whole["torch"].ravel())) == 8
    assert whole["half"].tolist() == list(range(8))


@pytest.mark.parametrize("transport", ["http", "websocket", "shared"])
def test_a_batch_has_the_structure_of_its_samples(lab, transport):
    batch = next(iter(lab.client("structured", batch_size=2, transport=transport)))
    assert list(batch) == ["point", "text", "raw", 7]
    assert (type(batch["point"]).__name__, batch["point"].x.tolist()) == ("Point", [0, 1])
    assert (batch["text"], batch["raw"]) == (["<b>0</b> 猫\n", "<b>1</b> 猫\n"], [b"\0", b"\1"])
    assert type(batch[7]) is tuple
    assert batch[7][0].tolist() == [1j, 1j]


def test_getitems_is_used_unless_it_draws_and_then_draws_stay_with_their_sample(serve_code, tmp_path):
    datasets = {
        "plain": user("Together", length=16, notes=str(tmp_path)),
        "drawing": user("Together", length=16, draws=True),
    }
    server = serve_code({"datasets": datasets})
    assert in_rank_order([order(server.client("plain", batch_size=8))]) == list(range(16))
    assert set(reads(tmp_path)) == {"8"}
    small, large = (
        np.concatenate([draws for _, draws in server.client("drawing", batch_size=size)]) for size in (2, 8)
    )
    assert np.array_equal(small, large)
    assert len(set(small)) == 16


def test_the_loaders_collate_function_wins_over_the_datasets(lab):
    assert list(lab.client("summed", batch_size=3)) == [3, 12]
    assert [index for _, index in next(iter(lab.client("summed", batch_size=3, collate_fn="as_list")))] == [0, 1, 2]


def test_a_collate_functions_faults_are_named(lab):
    with pytest.raises(CollateError, match=r"RuntimeError: cannot join these(.|\n)*user_code.py"):
        list(lab.client("n3", collate_fn="broken"))
    with pytest.raises(CollateError, match="object at 'thing'"):
        list(lab.client("n3", collate_fn="unsendable"))


def test_a_transform_that_works_in_place_never_reaches_the_cache(lab):
    plain = next(iter(lab.client("photos", batch_size=None)))["image"]
    for amount in (1, 1, 5):
        loader = lab.client("photos", batch_size=None, transforms=[{"type": "AddInPlace", "args": {"amount": amount}}])
        assert np.array_equal(next(iter(loader))["image"], plain + np.uint8(amount))


def test_worker_init_fn_runs_in_each_worker_first(lab):
    marks = np.concatenate(
        list(lab.client("n101", batch_size=4, worker_init_fn="mark_worker", transforms=["read_mark"]))
    )
    assert len(marks) == 101
    assert set(marks) <= {0, 1, 2}


def test_only_code_that_says_it_is_deterministic_is_cached(serve_code, tmp_path, photos):
    for name in ("kept", "fresh", "invert"):
        (tmp_path / name).mkdir()
    datasets = {
        "kept": user("Kept", length=6, notes=str(tmp_path / "kept")),
        "fresh": user("Numbers", length=6, notes=str(tmp_path / "fresh")),
        "photos": {"type": "ImageFolder", "args": {"root": photos}},
    }
    inverted = {"dataset": "photos", "transforms": [user("SlowInvert", notes=str(tmp_path / "invert")), *AUGMENT]}
    server = serve_code({"datasets": datasets, "loaders": {"invert": inverted}}, workers=1)
    for name in ("kept", "fresh", "invert"):
        run(server.client(name, batch_size=3), 3)
    assert (len(reads(tmp_path / "kept")), len(reads(tmp_path / "invert"))) == (6, 50)
    assert len(reads(tmp_path / "fresh")) >= 18


def test_a_sample_that_raises_is_shown_with_its_remote_traceback(lab):
    loader = lab.client("raising", batch_size=4)
    with pytest.raises(SampleError, match=r"sample 17 of 'raising': ValueError: no luck with 17") as caught:
        for _ in loader:
            pass
    assert "user_code.py" in str(caught.value)
    assert (caught.value.index, loader.info.step) == (17, 3)


def test_skipping_moves_no_other_row_and_fills_an_empty_batch_with_a_masked_one(lab):
    loader = lab.client("raising", batch_size=4, on_error="skip")
    seen = [(labels.tolist(), loader.info.valid.tolist()) for _, labels in loader]
    assert len(seen) == 10
    assert seen[4] == ([16, 18, 19], [True] * 3)
    assert seen[5][1] == [False]
    assert seen[6][0] == [24, 25, 26, 27]
    with pytest.raises(SampleError, match="max_skipped=4"):
        list(lab.client("raising", batch_size=4, on_error="skip", max_skipped=4))


def test_an_outage_is_never_skipped(lab):
    with pytest.raises(SampleError, match="TimeoutError"):
        list(lab.client("outage", on_error="skip"))


@pytest.mark.parametrize(("world_size", "tail"), [(1, "exact"), (4, "exact"), (4, "uneven"), (4, "pad")])
def test_an_iterable_dataset_is_dealt_like_any_other(lab, world_size, tail):
    for rank in range(world_size):
        options = {"batch_size": 5, "rank": rank, "world_size": world_size, "tail": tail}
        expected = [labels.tolist() for _, labels in lab.client("n21", **options)]
        assert [numbers.tolist() for numbers, _ in lab.client("counting", **options)] == expected


@pytest.mark.parametrize(("name", "options"), [("counting", {}), ("n21", {"sampler": "Shuffling"})])
def test_spooled_orders_resume_by_replay(lab, name, options):
    unbroken = run(lab.client(name, batch_size=4, **options), 2)
    first = lab.client(name, batch_size=4, **options)
    list(itertools.islice(iter(first), 3))
    resumed = lab.client(name, batch_size=4, **options)
    resumed.load_state_dict(first.state_dict())
    assert run(resumed, 2) == unbroken[3:]
    assert [digest for _, _, digest in unbroken[:6]] != [digest for _, _, digest in unbroken[6:]]


def test_an_iterable_dataset_refuses_a_shuffle_has_no_length_and_never_ends_early_in_silence(lab):
    with pytest.raises(ConfigError, match="iterable"):
        list(lab.client("counting", shuffle=True))
    with pytest.raises(TypeError, match="no length"):
        len(lab.client("counting"))
    with pytest.raises(SampleError, match="sample 30 of 'breaking': KeyError"):
        list(lab.client("breaking", batch_size=4, on_error="skip"))


@pytest.mark.parametrize(
    "options",
    [
        {"collate_fn": "user_code.as_list"},
        {"transforms": [{"_target_": "os.getcwd"}]},
        {"transforms": [{"type": "RandomApply", "args": {"transforms": ["os:getcwd"]}}]},
        {"sampler": {"type": "SequentialSampler", "args": {"child": {"type": "builtins.list"}}}},
        {"worker_init_fn": "live:anything#0"},
    ],
)
def test_a_request_names_no_code(lab, options):
    with pytest.raises(AccessDenied, match="may not name the code"):
        list(lab.client("n3", **options))


def test_a_registered_components_arguments_stay_json(lab):
    smuggled = {"type": "AddInPlace", "args": {"amount": {"_target_": "builtins.int"}}}  # It would add 0.
    with pytest.raises(SampleError, match="Cannot cast"):
        list(lab.client("photos", transforms=[smuggled]))


def test_an_installed_package_registers_components(serve, tmp_path):
    site = tmp_path / "site"
    (site / "plug-1.dist-info").mkdir(parents=True)
    (site / "plug-1.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: plug\nVersion: 1\n")
    (site / "plug-1.dist-info" / "entry_points.txt").write_text("[dataservice.components]\nScaled = plug:Scaled\n")
    (site / "plug.py").write_text("def Scaled(sample, by):\n    return by * sample['label']\n")
    server = serve(env={"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))})
    scaled = server.client("demo", batch_size=16, transforms=[{"type": "Scaled", "args": {"by": 3}}])
    assert np.array_equal(next(iter(scaled)), 3 * next(iter(server.client("demo", batch_size=16)))["label"])


CONSTANT = """
from part import VALUE
class Constant:
    def __len__(self): return 4000
    def __getitem__(self, index): return [VALUE] * 50
"""


def first_value(server):
    return next(iter(server.client("c", batch_size=None)))[0]


def test_refresh_reaches_new_streams_only_and_a_failed_import_changes_nothing(serve, tmp_path):
    (tmp_path / "mine.py").write_text(CONSTANT)
    (tmp_path / "part.py").write_text("VALUE = 1")
    server = serve({"datasets": {"c": {"type": "mine.Constant"}}}, workers=1)
    running = iter(server.client("c", batch_size=None, transport="shared"))
    next(running)
    (tmp_path / "part.py").write_text("VALUE = 2")
    assert first_value(server) == 1
    assert server.request("POST", "/datasets/c/refresh").is_success
    assert first_value(server) == 2
    (tmp_path / "part.py").write_text("VALUE = (")
    refused = server.request("POST", "/datasets/c/refresh")
    assert (refused.status_code, "SyntaxError" in refused.json()["detail"]) == (422, True)
    os.kill(server.worker_pids()[0], 9)  # Its successor has never seen either version.
    assert first_value(server) == 2
    assert {sample[0] for sample in running} == {1}


def test_reload_follows_edits_to_the_code_and_the_config(serve, tmp_path):
    (tmp_path / "mine.py").write_text(CONSTANT)
    (tmp_path / "part.py").write_text("VALUE = 1")
    server = serve({"datasets": {"c": {"type": "mine.Constant"}}}, "--reload", workers=1)
    assert first_value(server) == 1
    (tmp_path / "part.py").write_text("import missing_module")
    eventually(lambda: "missing_module" in server.log)
    assert first_value(server) == 1
    (tmp_path / "part.py").write_text("VALUE = 3")
    eventually(lambda: first_value(server) == 3)
    (tmp_path / "config.yaml").write_text("datasets: {d: {type: Demo}}")
    eventually(lambda: [each["name"] for each in server.get("/datasets")] == ["d"])
