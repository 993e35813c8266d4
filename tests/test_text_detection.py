import numpy as np
import pytest
import yaml
from PIL import Image

from dataservice import get_dataloader
from dataservice_client import DataLoaderClient

MAPS = ("threshold_map", "threshold_mask", "shrink_map", "shrink_mask")
CONFIG = """
dataset:
  train:
    dataset:
      type: ICDAR2015Dataset
      args:
        data_path: [./train.txt]
        pre_processes:
          - {type: IaaAugment, args: [{type: Fliplr, args: {p: 0.5}}, {type: Affine, args: {rotate: [-10, 10]}}]}
          - {type: EastRandomCropData, args: {size: [96, 64]}}
          - {type: MakeBorderMap}
          - {type: MakeShrinkMap}
        transforms: [{type: ToTensor, args: {}}]
        filter_keys: [img_path, img_name, text_polys, texts, ignore_tags, shape]
    loader: {batch_size: 2, shuffle: true, pin_memory: false, num_workers: 0, collate_fn: ''}
  validate:
    dataset: {type: ICDAR2015Dataset, args: {data_path: [./train.txt], transforms: [ToTensor]}}
    loader: {batch_size: 5, collate_fn: ICDARCollectFN}
"""


def halve_polygons(sample):
    return {**sample, "text_polys": sample["text_polys"] / 2}


@pytest.fixture
def project(tmp_path):
    """Five black pictures, each with white text. The first has an illegible region too."""
    for number in range(5):
        image = Image.new("RGB", (120, 80))
        image.paste("white", (30, 20 + number, 90, 50))
        image.save(tmp_path / f"{number}.png")
        boxes = [f"30,{20 + number},90,{20 + number},90,50,30,50,word", *["0,0,9,0,9,9,0,9,###"] * (number == 0)]
        (tmp_path / f"{number}.txt").write_text("\n".join(boxes))
    (tmp_path / "train.txt").write_text("".join(f"{number}.png\t{number}.txt\n" for number in range(5)))
    (tmp_path / "config").mkdir()
    (tmp_path / "config/db.yaml").write_text(CONFIG)
    return tmp_path


def test_the_server_and_get_dataloader_give_the_same_padded_batches_with_maps_on_the_text(project, serve):
    server, place = serve(project / "config/db.yaml"), {"rank": 1, "world_size": 2, "framework": "numpy"}
    section = yaml.safe_load(CONFIG)["dataset"]["train"]
    with (
        DataLoaderClient(server.url, "train", **place) as served,
        get_dataloader(section, True, base=project, **place) as own,
    ):
        for _ in range(2):  # The second epoch comes from the cache.
            valid = []
            for batch, same in zip(served, own, strict=True):
                assert batch.keys() == {"img", *MAPS}
                assert all(np.array_equal(batch[name], same[name]) for name in batch)
                assert batch["img"][:, 0][batch["shrink_map"] == 1].min() == 1
                valid += served.info.valid.tolist()
            assert valid == [True, True, False]
    with DataLoaderClient(server.url, "validate", **place) as served:
        (batch,) = served
    assert (batch["img"].shape, batch["img_name"], batch["shape"]) == ((5, 3, 80, 120), list("01234"), [[80, 120]] * 5)
    assert batch["ignore_tags"][:2] == [[False, True], [False]]


def test_a_users_pre_process_gets_polygons_as_an_array_and_they_are_collated_as_lists(project):
    section = yaml.safe_load(CONFIG)["dataset"]["validate"]
    section["dataset"]["args"]["pre_processes"] = [halve_polygons]
    section["loader"]["collate_fn"] = ""
    with get_dataloader(section, base=project) as loader:
        (batch,) = loader
    assert batch["text_polys"][1] == [[[15, 10.5], [45, 10.5], [45, 25], [15, 25]]]


def test_a_section_without_data_gives_no_loader():
    assert get_dataloader(None) is None
    assert get_dataloader({"dataset": {"type": "ICDAR2015Dataset", "args": {"data_path": [None]}}}) is None


def test_dbnets_own_config_is_served_as_it_is(real_data, serve, tmp_path):
    folder = real_data / "icdar2015/train"
    images = sorted((folder / "img").iterdir())
    (listed := tmp_path / "list.txt").write_text("".join(f"{one}\t{folder}/gt/gt_{one.stem}.txt\n" for one in images))
    flags = [f"--set=dataset.{name}.dataset.args.data_path=[{listed}]" for name in ("train", "validate")]
    server = serve(real_data / "dbnet-config/config/icdar2015_resnet18_FPN_DBhead_polyLR.yaml", *flags)
    with DataLoaderClient(server.url, "train") as loader:
        batches = list(loader)
    shapes = {"img": (1, 3, 640, 640), **dict.fromkeys(MAPS, (1, 640, 640))}
    assert [{name: array.shape for name, array in batch.items()} for batch in batches] == [shapes] * 10
    assert {array.dtype.name for array in batches[0].values()} == {"float32"}
    with DataLoaderClient(server.url, "validate") as loader:
        batches = {batch["img_name"][0]: batch for batch in loader}
    first = batches["img_1"]
    assert (len(batches), first["img"].shape, first["shape"]) == (10, (1, 3, 736, 1308), [[720, 1280]])
    assert (first["texts"][0][0], first["text_polys"][0][0][0]) == ("Genaxis Theatre", [377, 117])
