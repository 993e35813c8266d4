"""The vectors are the output of WenmuZhou/DBNet.pytorch (commit e03acf0) on ICDAR 2015 training annotations."""

from pathlib import Path

import numpy as np
import pytest

from dataservice.hashing import Draws
from dataservice.transforms.ocr.maps import MakeBorderMap, MakeShrinkMap
from dataservice_client.errors import ConfigError, DecodeError

VECTORS = Path(__file__).parents[2] / "vectors" / "dbnet"


def maps(polygons, ignored=None, shape=(60, 130), **shrink):
    sample = {"img": np.zeros((*shape, 3), np.uint8), "text_polys": polygons}
    if ignored is not None:
        sample["ignore_tags"] = ignored
    return MakeShrinkMap(**shrink)(MakeBorderMap()(sample, Draws(0)), Draws(0))


def box(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def bounds(plane):
    rows, columns = np.nonzero(plane)
    return columns.min(), rows.min(), columns.max(), rows.max()


def check_against(folder):
    paths = sorted(folder.glob("*.npz"))
    assert paths
    for expected in map(np.load, paths):
        made = maps(expected["polygons"], expected["ignore"].tolist(), (720, 1280))
        for name in ("shrink_map", "shrink_mask", "threshold_mask"):
            assert made[name].dtype == np.float32
            assert np.array_equal(made[name], expected[name])
        assert np.abs(made["threshold_map"] - expected["threshold_map"]).max() < 0.00025  # Stored as float16.
        assert made["ignore_tags"] == expected["ignore_after"].tolist()


def test_the_maps_equal_dbnets():
    check_against(VECTORS)


def test_the_maps_equal_dbnets_on_all_the_public_images(real_data):
    check_against(real_data.parent / "reference" / "dbnet")


@pytest.mark.parametrize("direction", [1, -1])
def test_a_rectangle_shrinks_and_grows_alike_in_either_direction(direction):
    made = maps([box(10, 10, 110, 40)[::direction]])
    assert (bounds(made["shrink_map"]), made["shrink_map"].sum()) == ((20, 20, 100, 30), 891)
    assert bounds(made["threshold_mask"]) == (0, 0, 120, 50)
    assert made["threshold_map"][[10, 15, 25], 60] == pytest.approx([0.7, 0.7 - 0.4 * 5 / 9.6923, 0.3], abs=1e-5)


def test_the_py_shrink_scales_towards_the_centre():
    assert bounds(maps([box(10, 10, 110, 40)], shrink_type="py")["shrink_map"]) == (40, 19, 80, 31)


def test_small_flat_and_outlying_text_is_masked_out_and_flagged():
    polygons = [box(5, 5, 50, 10), [[60, 20], [80, 40], [100, 60], [80, 40]], box(-90, -90, -9, -9), box(5, 20, 50, 50)]
    made = maps(polygons, [False] * 4)
    assert made["ignore_tags"] == [True, True, True, False]
    assert made["shrink_mask"][[7, 30, 30], [20, 70, 20]].tolist() == [0, 0, 1]
    assert polygons[2][0] == [-90, -90]


def test_text_that_crosses_the_edge_keeps_its_border():
    whole, cut = maps([box(30, 10, 110, 40)]), maps([box(-20, 10, 60, 40)])
    assert np.allclose(cut["threshold_map"][:, :80], whole["threshold_map"][:, 50:], atol=1e-5)


def test_polygons_of_unequal_length_stay_so():
    polygons = [box(5, 5, 50, 50), [[60, 5], [90, 5], [120, 5], [120, 50], [90, 40], [60, 50]]]
    made = maps(polygons)
    assert made["text_polys"] == polygons
    assert made["shrink_map"][25, [27, 90]].tolist() == [1, 1]


def test_an_image_without_text_is_all_background():
    made = maps([], [])
    planes = [np.unique(made[name]).tolist() for name in ("shrink_map", "shrink_mask", "threshold_mask")]
    assert (planes, np.unique(made["threshold_map"])) == ([[0], [1], [0]], pytest.approx([0.3]))


def test_maps_that_are_kept_are_not_overwritten_by_later_ones():
    row = maps([box(10, 10, 110, 40)], shape=(640, 640))["shrink_map"][25]
    for _ in range(3):
        maps([], shape=(640, 640))
    assert row.sum() == 81


@pytest.mark.parametrize("polygons", [[[1, 2, 3]], [[]], [box(0, 0, float("nan"), 5)], [box(0, 0, 1e30, 5)], ["ab"]])
def test_wrong_polygons_are_refused(polygons):
    with pytest.raises(DecodeError, match="text_polys"):
        maps(polygons)


def test_missing_or_uneven_fields_are_refused():
    with pytest.raises(ConfigError, match="text_polys"):
        maps(None)
    with pytest.raises(DecodeError, match="1 text_polys, but 2 ignore_tags"):
        maps([box(0, 0, 9, 9)], [True, False])
