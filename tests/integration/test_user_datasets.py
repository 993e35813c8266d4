"""Datasets of other libraries, unchanged, both served from a config and given to `dataservice.DataLoader`."""

import json

import datasets
import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image
from torchvision import transforms

from dataservice import DataLoader
from dataservice_client import SampleError
from tests.processes import run, write_script
from tests.texts import write_tokenizer

WORKERS = pytest.mark.parametrize("workers", [0, 2])


def same(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)


@pytest.fixture
def pictures(tmp_path):
    random = np.random.default_rng(0)
    for number in range(14):
        folder = tmp_path / "pictures" / "abc"[number % 3]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (40 + number, 50, 3), np.uint8)).save(folder / f"{number}.jpg")
    return tmp_path / "pictures"


def image_folder(root, *steps):
    """Return an ImageFolder, and the spec of the same."""
    specs = [{"_target_": f"torchvision.transforms.{name}", **args} for name, args in steps]
    composed = {"_target_": "torchvision.transforms.Compose", "transforms": specs}
    made = transforms.Compose([getattr(transforms, name)(**args) for name, args in steps])
    spec = {"type": "torchvision.datasets.ImageFolder", "args": {"root": str(root), "transform": composed}}
    return torchvision.datasets.ImageFolder(root, made), spec


def test_an_image_folder_gives_torchs_batches(pictures, serve):
    dataset, spec = image_folder(pictures, ("Resize", {"size": 32}), ("CenterCrop", {"size": 24}), ("ToTensor", {}))
    expected = list(torch.utils.data.DataLoader(dataset, 4))
    server = serve({"datasets": {"pictures": spec}})
    same(server.client("pictures", batch_size=4, framework="torch"), expected)
    same(DataLoader(dataset, 4), expected)
    same(DataLoader(dataset, 4, num_workers=2), expected)
    assert server.get("/datasets/pictures")["classes"] == ["a", "b", "c"]


def test_random_pil_transforms_are_the_same_anywhere_and_differ_by_epoch(pictures, serve):
    steps = ("RandomResizedCrop", {"size": 16}), ("ColorJitter", {"hue": 0.3}), ("RandAugment", {}), ("ToTensor", {})
    dataset, spec = image_folder(pictures, *steps)
    served = serve({"datasets": {"pictures": spec}}).client("pictures", batch_size=4, framework="torch")
    first, second = list(served), list(served)
    assert not torch.equal(first[0][0], second[0][0])
    for loader in (DataLoader(dataset, 4), DataLoader(dataset, 4, num_workers=3)):
        same([*loader, *loader], first + second)


@WORKERS
def test_an_image_folders_damaged_file_is_named(pictures, workers):
    (pictures / "b" / "4.jpg").write_bytes(b"no picture")
    with pytest.raises(SampleError, match=r"b/4\.jpg"):
        list(DataLoader(image_folder(pictures, ("ToTensor", {}))[0], num_workers=workers))


@pytest.fixture
def table():
    texts = [f"the number {'1' * (n % 5 + 1)}" for n in range(21)]
    return datasets.Dataset.from_dict({"text": texts, "label": range(21), "x": np.eye(21, 3).tolist()})


@pytest.mark.parametrize("kind", [None, "numpy", "torch"])
def test_a_hugging_face_dataset_gives_torchs_batches(table, tmp_path, serve, kind):
    def split(loader):
        return [(list(map(str, batch.pop("text"))), batch) for batch in loader]

    table = table.with_format(kind)
    table.save_to_disk(tmp_path / "table")
    spec = {"type": "datasets.load_from_disk", "args": {"dataset_path": tmp_path / "table"}}
    server = serve({"datasets": {"table": spec}})
    texts, expected = zip(*split(torch.utils.data.DataLoader(table, 8)), strict=True)
    for loader in (server.client("table", batch_size=8, framework="torch"), DataLoader(table, 8, num_workers=2)):
        our_texts, ours = zip(*split(loader), strict=True)
        assert our_texts == texts
        same(ours, expected)


@WORKERS
def test_a_hugging_face_collators_batch_encoding_comes_back_and_moves(table, tmp_path, workers):
    write_tokenizer(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"), pad_token="</s>")
    table = table.map(lambda row: tokenizer(row["text"]), remove_columns=["text", "x"])
    collate = transformers.DataCollatorWithPadding(tokenizer)
    ours = list(DataLoader(table, 8, num_workers=workers, collate_fn=collate))
    assert {type(batch) for batch in ours} == {transformers.BatchEncoding}
    same(ours, torch.utils.data.DataLoader(table, 8, collate_fn=collate))
    moved = next(iter(DataLoader(table, 8, num_workers=workers, collate_fn=collate, device="meta")))
    assert moved.input_ids.device.type == "meta"


@WORKERS
def test_a_hugging_face_iterable_dataset_is_sharded_once_and_follows_its_epoch(table, workers):
    def labels(loader):
        return [label for batch in loader for label in batch["label"].tolist()]

    stream = table.to_iterable_dataset(num_shards=3).shuffle(seed=1, buffer_size=8)
    alone = DataLoader(stream, 4, num_workers=workers)
    first, second = labels(alone), labels(alone)
    assert (alone.info.epoch, sorted(first), sorted(second)) == (1, list(range(21)), list(range(21)))
    assert first != second
    stream.set_epoch(5)
    assert labels(alone) == [row["label"] for row in stream]
    assert alone.info.epoch == 5
    halves = [labels(DataLoader(stream, 4, num_workers=workers, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(halves[0] + halves[1]) == list(range(21))


PADDLE_DATASET = """
    import numpy as np
    import paddle
    from paddle.vision import transforms

    class Squares(paddle.io.Dataset):
        def __init__(self, flip):
            steps = [transforms.RandomHorizontalFlip(flip), transforms.Resize(4), transforms.ToTensor()]
            self.transform = transforms.Compose(steps)

        def __len__(self):
            return 10

        def __getitem__(self, index):
            picture = (np.arange(8 * 8 * 3).reshape(8, 8, 3) + index).astype("uint8")
            return self.transform(picture), np.array([index], "int64")
"""
PADDLE_SCRIPT = """
    import inspect, json, sys
    import paddle
    import dataservice
    from dataservice_client import DataLoaderClient
    from squares import Squares

    def plain(loader):
        return [[isinstance(x, paddle.Tensor), str(x.dtype), x.tolist()] for batch in loader() for x in batch]

    theirs, ours = (inspect.signature(kind).parameters for kind in (paddle.io.DataLoader, dataservice.DataLoader))
    assert theirs.keys() <= ours.keys()
    usual = {"places": paddle.CPUPlace(), "return_list": True, "use_shared_memory": False, "use_buffer_reader": True}
    sampler = paddle.io.DistributedBatchSampler(Squares(0), 2, num_replicas=2, rank=1, shuffle=True)
    sharded = dataservice.DataLoader(Squares(0), batch_sampler=sampler, num_workers=1, rank=1, world_size=2)
    sampler.set_epoch(3)
    results = {
        "paddle": plain(paddle.io.DataLoader(Squares(0), batch_size=4, **usual)),
        "inline": plain(dataservice.DataLoader(Squares(0), batch_size=4)),
        "workers": plain(dataservice.DataLoader(Squares(0), batch_size=4, num_workers=2, **usual)),
        "served": plain(DataLoaderClient(sys.argv[1], "fixed", batch_size=4, framework="paddle")),
        "random": plain(dataservice.DataLoader(Squares(0.5), batch_size=4, num_workers=2)),
        "served random": plain(DataLoaderClient(sys.argv[1], "random", batch_size=4, framework="paddle")),
        "sharded": [labels[:, 0].tolist() for _, labels in sharded],
        "sampler": list(sampler),
    }
    print(json.dumps(results))
"""


def test_a_paddle_dataset_gives_paddles_batches(tmp_path, serve):
    write_script(tmp_path, PADDLE_DATASET, "squares.py")
    flips = {"fixed": 0, "random": 0.5}
    server = serve({"datasets": {name: {"type": "squares.Squares", "args": {"flip": p}} for name, p in flips.items()}})
    got = json.loads(run(write_script(tmp_path, PADDLE_SCRIPT), server.url).splitlines()[-1])
    assert got["inline"] == got["workers"] == got["served"] == got["paddle"]
    assert got["random"] == got["served random"] != got["paddle"]
    assert got["sharded"] == got["sampler"]
