import ctypes
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dataservice import hashing
from dataservice.hashing import Draws
from dataservice.transforms.flips import RandomHorizontalFlip, RandomVerticalFlip
from dataservice.transforms.fused import fuse
from dataservice.transforms.geometry import CenterCrop, Pad, RandomCrop, RandomResizedCrop, Resize
from dataservice_client.errors import ConfigError, LimitExceeded

sides = st.integers(1, 150)
sizes = st.tuples(sides, sides)
modes = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
levels = st.integers(0, 255)


def chains(*filters):
    filters = st.sampled_from(filters)
    step = st.one_of(
        st.builds(Resize, sizes, filters),
        st.builds(RandomResizedCrop, sizes, interpolation=filters),
        st.builds(CenterCrop, sizes),
        st.builds(RandomCrop, sizes, st.integers(0, 9), st.just(True), levels, modes),
        st.builds(Pad, st.tuples(*[st.integers(0, 40)] * 4), levels, modes),
        st.builds(RandomHorizontalFlip),
        st.builds(RandomVerticalFlip),
    )
    return st.lists(step, max_size=5)


any_chain = chains("nearest", "bilinear", "bicubic")
thorough = settings(max_examples=int(os.environ.get("EXAMPLES", 150)), deadline=None, derandomize=True, database=None)


def noise(*shape, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    pixels.flags.writeable = False
    return pixels


def keys_for(steps, rows, seed=0):
    return [hashing.derive(hashing.key(seed, index), np.arange(rows)) for index in range(len(steps))]


def run(passes, pixels, keys):
    keys = iter(keys)
    for one in passes:
        pixels = one.plan(np.array([pixels.shape[:2]]), [next(keys) for _ in one.steps]).render(0, pixels)
    return pixels


def one_at_a_time(steps):
    return [fuse([step])[0] for step in steps]


def first_plan(steps, size, channels_first=False):
    steps = fuse(steps)[0].steps
    return fuse(steps, channels_first)[0].plan(np.array([size]), keys_for(steps, 1))


@thorough
@given(chains("nearest"), sizes, st.sampled_from([(), (1,), (2,), (3,), (4,), (9,)]), st.booleans())
def test_fused_steps_give_what_they_give_one_at_a_time(steps, size, channels, channels_first):
    pixels, keys = noise(*size, *channels), keys_for(steps, 1)
    expected = run(one_at_a_time(steps), pixels, keys)
    expected = np.atleast_3d(expected).transpose(2, 0, 1) if channels_first else expected
    np.testing.assert_array_equal(run(fuse(steps, channels_first), pixels, keys), expected, strict=True)
    floats = run(fuse(steps, channels_first), pixels.astype(np.float32), keys)
    np.testing.assert_array_equal(floats, expected.astype(np.float32), strict=True)


@thorough
@given(chains("bilinear"), sizes, st.booleans())
def test_fusing_a_smooth_resize_changes_only_rounding(steps, size, channels_first):
    steps = fuse(steps)[0].steps
    pixels, keys = noise(*size, 3), keys_for(steps, 1)
    expected = run(one_at_a_time(steps), pixels, keys).astype(int)
    expected = expected.transpose(2, 0, 1) if channels_first else expected
    assert np.abs(run(fuse(steps, channels_first), pixels, keys) - expected).max() <= 1
    assert np.abs(run(fuse(steps, channels_first), pixels.astype(np.float64), keys) - expected).max() <= 1.5


@thorough
@given(any_chain, sizes)
def test_pixels_outside_the_window_do_not_matter(steps, size):
    plan, pixels = first_plan(steps, size), noise(*size, 3)
    top, left, bottom, right = plan.window(0)
    assert 0 <= top < bottom <= size[0] and 0 <= left < right <= size[1]
    spoiled = ~pixels
    spoiled[top:bottom, left:right] = pixels[top:bottom, left:right]
    np.testing.assert_array_equal(plan.render(0, spoiled), plan.render(0, pixels))


def test_the_window_of_a_centre_crop_leaves_out_the_sides():
    top, left, bottom, right = first_plan([Resize(256), CenterCrop(224)], (512, 1024)).window(0)
    assert np.abs(np.subtract((top, left, bottom, right), (32, 288, 480, 736))).max() <= 3


@pytest.fixture(scope="module")
def fenced():
    """A megabyte with a page on each side that cannot be read or written."""
    page, size = mmap.PAGESIZE, 1 << 20
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
    return memory[page:-page]


@thorough
@given(any_chain, sizes, st.sampled_from([1, 2, 3, 4, 8]), st.booleans())
def test_the_kernel_stays_inside_its_buffers(fenced, steps, size, channels, channels_first):
    plan, pixels = first_plan(steps, size, channels_first), noise(*size, channels)
    expected = plan.render(0, pixels)
    for source, out in (
        (fenced[: pixels.size], fenced[-expected.size :]),
        (fenced[-pixels.size :], fenced[: expected.size]),
    ):
        source[:] = pixels.ravel()
        plan.render_many(source, np.array([0]), channels, out.reshape(1, *expected.shape))
        np.testing.assert_array_equal(out, expected.ravel())


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("channels", [0, 3])
@pytest.mark.parametrize(
    "steps",
    [
        [RandomResizedCrop(70), RandomHorizontalFlip()],
        [RandomVerticalFlip(), Resize(40, "bicubic"), CenterCrop(50)],
        [RandomCrop(32, 4, True, padding_mode="reflect"), RandomHorizontalFlip()],
    ],
)
def test_a_row_is_the_same_alone_and_in_a_batch(steps, channels, channels_first):
    shapes = np.random.default_rng(0).integers(1, 200, (20, 2))
    images = [noise(*shape, *[channels][:channels], seed=row) for row, shape in enumerate(shapes)]
    offsets = np.cumsum([0] + [image.size for image in images[:-1]])
    passes, keys = fuse(steps, channels_first), keys_for(steps, len(images))
    plan = passes[0].plan(shapes, keys)
    out = np.zeros((len(images), *plan.shape(0, channels)), np.uint8)
    plan.render_many(np.concatenate([image.ravel() for image in images]), offsets, channels, out)
    for row, image in enumerate(images):
        np.testing.assert_array_equal(out[row], plan.render(row, image), strict=True)
        np.testing.assert_array_equal(out[row], run(passes, image, [own[row : row + 1] for own in keys]))


@pytest.mark.parametrize("offset", [-1, 1, 2**63 - 1])
def test_an_image_outside_the_buffer_is_refused(offset):
    with pytest.raises(ValueError, match="outside the buffer"):
        first_plan([], (4, 4)).render_many(noise(48), np.array([offset]), 3, np.empty((1, 4, 4, 3), np.uint8))


def test_an_output_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="out must be"):
        first_plan([], (4, 4)).render_many(noise(48), np.array([0]), 3, np.empty((1, 4, 3, 3), np.uint8))


def test_strided_arrays_work_as_input_and_output():
    pixels, out = noise(40, 60, 3)[::2, ::-1], np.zeros((20, 70, 3), np.uint8)
    first_plan([], (20, 60)).render(0, pixels, out[:, :60])
    np.testing.assert_array_equal(out, np.pad(pixels, ((0, 0), (0, 10), (0, 0))))


@pytest.mark.parametrize(
    ("steps", "lengths"),
    [
        ([], [0]),
        ([CenterCrop(9), RandomVerticalFlip(), Resize(8), CenterCrop(4), RandomHorizontalFlip()], [5]),
        ([Pad(4), RandomCrop(9)], [2]),
        ([Resize(9), RandomHorizontalFlip(), RandomResizedCrop(4)], [2, 1]),
        ([Pad(1), Pad(2), Resize(9), Pad(3)], [1, 3]),
    ],
)
def test_a_run_is_cut_only_at_a_second_resize_or_padding(steps, lengths):
    passes = fuse(steps, channels_first=True)
    assert [len(one.steps) for one in passes] == lengths
    assert [one.channels_first for one in passes] == [False] * (len(lengths) - 1) + [True]


def test_a_plan_knows_whether_its_rows_have_one_size():
    (one,), keys = fuse([Resize(10)]), keys_for([None], 2)
    assert one.plan(np.array([[20, 30], [40, 60]]), keys).uniform
    assert not one.plan(np.array([[20, 30], [30, 20]]), keys).uniform


@pytest.mark.parametrize(
    ("step", "size", "error"),
    [
        (RandomCrop(20), (30, 19), ConfigError),
        (Pad(-10), (30, 20), ConfigError),
        (Resize(20), (0, 20), ConfigError),
        (Resize(20), (1, 1000), LimitExceeded),
        (Pad(8000), (400, 30), LimitExceeded),
        (Resize([1, 16_000]), (1 << 20, 1), LimitExceeded),
    ],
)
def test_a_row_that_cannot_be_done_is_named(step, size, error):
    with pytest.raises(error) as raised:
        fuse([step])[0].plan(np.array([(30, 30), size, (30, 30)]), keys_for([step], 3))
    assert raised.value.details == {"row": 1}


def test_only_the_cropped_part_of_a_huge_resize_is_computed():
    steps = [Resize(256), CenterCrop(224)]
    assert (run(fuse(steps), np.full((2, 3000, 3), 7, np.uint8), keys_for(steps, 1)) == 7).all()


def test_an_image_wider_than_the_output_limit_can_still_be_flipped():
    pixels = noise(2, 20_000)
    np.testing.assert_array_equal(RandomHorizontalFlip(1)(pixels, Draws(0)), pixels[:, ::-1])


def test_a_step_alone_keeps_the_structure_of_its_sample():
    image, label = CenterCrop(2)((Image.new("RGB", (5, 4), (1, 2, 3)), 7), Draws(0))
    assert (image.tolist(), label) == ([[[1, 2, 3]] * 2] * 2, 7)


DIGEST = """
import sys, numpy as np
from dataservice import hashing
from dataservice.transforms.flips import RandomHorizontalFlip
from dataservice.transforms.fused import fuse
from dataservice.transforms.geometry import RandomCrop, RandomResizedCrop
assert "numba" not in sys.modules
pixels, outputs = hashing.derive(1, np.arange(45_000)).view(np.uint8).reshape(300, 400, 3), []
crops = [RandomResizedCrop(size, interpolation=kind) for size in (5, 50, 224) for kind in (0, 2, 3)]
for crop in [RandomCrop(99, 60, padding_mode="reflect"), *crops]:
    for channels_first in (False, True):
        keys = [hashing.derive(seed, np.arange(4)) for seed in (2, 3)]
        plan = fuse([crop, RandomHorizontalFlip()], channels_first)[0].plan(np.array([[300, 400]] * 4), keys)
        outputs += [plan.render(row, pixels) for row in range(4)]
print(hashing.digest(*outputs))
"""


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param({}, id="this CPU"),
        # This locator serves only zipped code, so Numba finds nowhere to keep a cache, as on a read-only install.
        pytest.param({"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_LOCATOR_CLASSES": "ZipCacheLocator"}, id="any CPU"),
    ],
)
def test_the_bytes_are_the_same_on_any_cpu_with_or_without_a_cache(environment):
    printed = subprocess.check_output([sys.executable, "-c", DIGEST], env=os.environ | environment, text=True)
    assert printed.strip() == "ece11c4f9bac6cae2940504469b72ffd"


def test_a_batch_whose_rows_were_all_skipped_can_be_planned():
    steps = [Pad(-1), RandomResizedCrop(9), RandomCrop(4), RandomHorizontalFlip()]
    assert fuse(steps)[0].plan(np.zeros((0, 2), np.int64), keys_for(steps, 0)).uniform


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_many_channels_cannot_take_unbounded_memory(dtype):
    with pytest.raises(LimitExceeded, match="needed for resizing"):
        Resize([1, 16_000])(np.zeros((16_000, 1, 100), dtype), Draws(0))
