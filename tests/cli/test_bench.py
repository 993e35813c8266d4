from tests.batches import user
from tests.cli.commands import complaint, run, run_json, write_config


def test_the_first_epoch_is_timed_apart_from_the_cached_ones(photos):
    found = run_json("bench", photos, "--seconds", 1, "--batch-size", 25, "--workers", 1, "--step-time", 0.05)
    first, later = found["phases"]
    assert (found["loader"], found["workers"], found["batch_size"]) == ("images-224", 1, 25)
    assert (first["samples"], first["batches"], first["cache_hit_rate"]) == (50, 2, 0)
    assert (later["cache_hit_rate"], later["bottleneck"]) == (1, "consumer")
    assert later["samples_per_second"] == later["samples"] / later["seconds"] <= 25 / 0.05


def test_a_slow_dataset_is_named_and_an_unfinished_epoch_is_admitted(tmp_path):
    datasets = {"slow": user("Numbers", length=10**9, seconds=0.02)}
    loaders = {"train": {"dataset": "slow", "batch_size": 2, "pool": "own"}}
    config = write_config(tmp_path, datasets=datasets, loaders=loaders, pools={"own": {"workers": 3}})
    lines = run("bench", config, "--seconds", 0.5).stdout.splitlines()
    assert lines[0] == "train: 3 workers, batch size 2"
    assert "Reading samples is the bottleneck" in lines[3]
    assert "did not end" in lines[4]


def test_a_failing_sample_gets_one_line(tmp_path):
    config = write_config(tmp_path, datasets={"bad": user("Faulty", length=9, bad=[4], how="raise")})
    assert "sample 4 of 'bad'" in complaint("bench", config)
