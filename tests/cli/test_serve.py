import os
import subprocess
import sys

import pytest
import safetensors.numpy

from tests.batches import write_photos


def test_the_lines_printed_at_start_up_work(serve, tmp_path):
    write_photos(tmp_path / "my photos", 5)
    server = serve(tmp_path / "my photos", token="sesame")
    lines = server.log.splitlines()
    python, shell = (lines[lines.index(title) + 1].strip() for title in ("In Python:", "In a shell:"))
    subprocess.run(
        [sys.executable, "-c", f"{python}; assert batch['image'].shape == (5, 224, 224, 3)"], check=True, env=server.env
    )
    subprocess.run(shell, shell=True, check=True, cwd=tmp_path, env=server.env)
    assert safetensors.numpy.load_file(tmp_path / "batch.safetensors")["label"].tolist() == [0, 0, 1, 1, 2]
    assert "sesame" not in server.log


def test_flags_are_also_variables(serve, tmp_path, photos):
    variables = {
        "WORKERS": "3",
        "CACHE_SIZE": "1MiB",
        "DATA_ROOT": f"{tmp_path}:{photos}",
        "SET": "loaders.demo-train.seed=5",
    }
    server = serve(env={f"DATASERVICE_{name}": value for name, value in variables.items()}, workers=None)
    assert (len(server.worker_pids()), server.get("/status")["cache"]["capacity"]) == (3, 1 << 20)
    assert server.get("/loaders/demo-train")["seed"] == 5
    assert server.request("PUT", "/datasets/p", json={"type": "ImageFolder", "args": {"root": str(photos)}}).is_success


def test_one_dataset_that_does_not_open_leaves_the_others_serving_and_is_tried_again(serve, tmp_path):
    server = serve({"datasets": {"good": {"type": "Demo"}, "late": {"type": "ImageFolder", "args": {"root": "late"}}}})
    assert [each["status"] for each in server.get("/datasets")] == ["ready", "failed"]
    write_photos(tmp_path / "late", 3)
    assert len(server.client("late")) == 3


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("datasets: {a: {type: ImageFolder, args: {root: nowhere}}}", "nowhere"),
        ("datasets: {a: {type: missing_module.Data}}", "No module named 'missing_module'"),
        ("datasets: {a: Demo}\nloaders: {b: {dataset: a, transforms: [{type: Resize, args: {size: -1}}]}}", "size"),
        ("datasets: {a: Demo", "config.yaml"),
    ],
)
def test_a_wrong_config_is_one_clear_line(tmp_path, config, cause):
    (tmp_path / "config.yaml").write_text(config)
    command = [sys.executable, "-m", "dataservice", "serve", "config.yaml", "--port", "0", "--workers", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, env=os.environ)
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert cause in done.stderr


def test_a_port_in_use_is_one_clear_line(server):
    command = [sys.executable, "-m", "dataservice", "serve", "--port", str(server.port)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, len(done.stderr.splitlines()), "--port" in done.stderr) == (2, 1, True)
