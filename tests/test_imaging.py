import contextlib
import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from dataservice.imaging import Encoded, cropping
from dataservice_client.errors import DecodeError, LimitExceeded

END = b"\xff\xd9"


def picture(height=203, width=157):
    coarse = np.random.default_rng(0).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def saved(image, kind="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def by_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA").convert("RGB"))


def sampled(factors, *options):
    flags = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factors, *options]
    return cv2.imencode(".jpg", np.asarray(picture()), flags)[1].tobytes()


def with_stray_bytes(data):
    return data.replace(b"\xff\xdb", b"\x00\x11\x22\xff\xdb", 1)


def unfinished(data):
    return data[: data.rindex(b"\xff\xc4")] + END


JPEGS = {
    "4:4:4": saved(picture(), subsampling=0),
    "4:2:2": saved(picture(), subsampling=1),
    "4:2:0": saved(picture(), subsampling=2),
    "4:4:0": sampled(cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440),
    "4:1:1": sampled(cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411),
    "grey": saved(picture().convert("L")),
    "CMYK": saved(picture().convert("CMYK")),
    "subsampled CMYK": saved(picture().convert("CMYK"), subsampling=2),
    "progressive": saved(picture(400), progressive=True),
    "unfinished progressive": unfinished(saved(picture(400), progressive=True)),
    "progressive with restarts": saved(picture(400), progressive=True, restart_marker_rows=1),
    "restarts": saved(picture(), restart_marker_blocks=3),
    "stray bytes": with_stray_bytes(saved(picture())),
    "stray bytes and restarts": with_stray_bytes(saved(picture(), restart_marker_rows=1)),
    "stray bytes and progressive": with_stray_bytes(saved(picture(), progressive=True)),
    "padded": saved(picture())[:-2] + bytes(500) + END,
    "narrow": saved(picture(300, 4)),
}
OTHERS = {
    **{kind: saved(picture(), kind) for kind in ("PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")},
    **{f"PNG {mode}": saved(picture().convert(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGBA")},
    "PNG with a transparent palette": saved(picture().convert("P"), "PNG", transparency=bytes(range(200))),
    "TIFF CMYK": saved(picture().convert("CMYK"), "TIFF"),
    "TIFF LZW": saved(picture(), "TIFF", compression="tiff_lzw"),
}
FILES = JPEGS | OTHERS


def check_windows(image, count):
    whole = image.decode()
    assert whole.shape == (*image.size(), 3)
    random = np.random.default_rng(1)
    for _ in range(count):
        (top, bottom), (left, right) = (
            sorted(random.choice(side + 1, 2, replace=False).tolist()) for side in image.size()
        )
        part = image.decode((top, left, bottom, right))
        assert part.shape == whole.shape and part.flags.c_contiguous
        assert np.array_equal(part[top:bottom, left:right], whole[top:bottom, left:right])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_pillows_colours(name):
    pixels = Encoded(FILES[name]).decode()
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
    assert pixels.shape == (*Encoded(FILES[name]).size(), 3)
    assert np.abs(pixels.astype(int) - by_pillow(FILES[name])).max() <= (2 if "CMYK" in name else 0)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(kind):
    deep = np.arange(0, 65536, 16, np.uint16).reshape(64, 64)
    assert np.array_equal(Encoded(saved(Image.fromarray(deep), kind)).decode(), np.dstack([deep >> 8] * 3))


def test_samples_with_no_fixed_range_are_refused():
    with pytest.raises(DecodeError, match="float samples"):
        Encoded(saved(Image.fromarray(np.ones((4, 4), np.float32)), "TIFF")).decode()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_is_applied_unless_declined(kind, orientation):
    data = saved(picture(61, 45), kind, orientation)
    assert np.array_equal(Encoded(data).decode(), by_pillow(data))
    assert np.array_equal(Encoded(data, orient=False).decode(), by_pillow(saved(picture(61, 45), kind)))
    check_windows(Encoded(data), 6)
    check_windows(Encoded(data, orient=False), 2)


def test_broken_exif_leaves_the_image_as_stored():
    assert Encoded(saved(picture(), exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")).decode().shape == (203, 157, 3)


@pytest.mark.parametrize("min_side", [None, 70, 30, 1])
@pytest.mark.parametrize("name", JPEGS)
def test_a_window_holds_the_pixels_of_a_whole_decode(name, min_side):
    image = Encoded(JPEGS[name], min_side=min_side)
    whole = image.decode()
    assert whole.shape == (*image.size(), 3)
    for bottom in [*range(1, min(len(whole), 50)), len(whole) - 3, len(whole)]:
        assert np.array_equal(image.decode((0, 0, bottom, whole.shape[1]))[:bottom], whole[:bottom]), bottom


def large(*options, mode="RGB", size=(333, 411), **named):
    image = picture(*size).convert(mode)
    return cv2.imencode(".jpg", np.asarray(image), options)[1].tobytes() if options else saved(image, **named)


LARGE = {
    "4:4:4": large(subsampling=0, quality=100),
    "4:2:2": large(subsampling=1, optimize=True),
    "4:2:0": large(subsampling=2, quality=95, optimize=True),
    "4:4:0": large(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440),
    "4:1:1": large(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411),
    "a last unit of one pixel": large(size=(321, 401)),
    "grey": large(mode="L"),
    "grey with factors": large(mode="L", subsampling=2),
    "RGB": large(keep_rgb=True),
    "restarts": large(restart_marker_blocks=7),
    "stray bytes": with_stray_bytes(large()),
    "turned": large(orientation=7),
}


@pytest.mark.parametrize("min_side", [None, 160, 80, 1])
@pytest.mark.parametrize("name", LARGE)
def test_a_window_cut_from_the_coded_blocks_is_exact(name, min_side):
    image = Encoded(LARGE[name], min_side=min_side)
    check_windows(image, 30)
    height, width = image.size()
    for side in range(1, 20):
        corner = image.decode((height - side, width - side, height, width))
        assert np.array_equal(corner[-side:, -side:], image.decode()[-side:, -side:])


def layout(data, restart=0):
    scan = data.index(b"\xff\xda")
    huffman = [at for at in range(scan) if data.startswith(b"\xff\xc4", at)]
    return cropping.Layout(data.index(b"\xff\xc0"), scan, huffman, restart)


@pytest.mark.parametrize("name", LARGE)
def test_a_cut_is_a_small_and_sound_jpeg(name):
    data = LARGE[name]
    cut, (top, left, bottom, right) = cropping.crop(data, layout(data, 7 * (name == "restarts")), (99, 99, 150, 200), 1)
    assert len(cut) < len(data) / 5
    assert Encoded(cut, orient=False).decode().shape == (bottom - top, right - left, 3)


def test_padding_before_a_restart_marker_does_not_shift_a_window():
    check_windows(Encoded(LARGE["restarts"].replace(b"\xff\xd3", b"\x00\x00\xff\xd3")), 30)
    check_windows(Encoded(LARGE["restarts"].replace(b"\xff\xd3", b"\xff\xff\xd3")), 30)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.sampled_from(["4:2:0", "restarts"]),
    st.lists(st.tuples(st.integers(150, 900), st.integers(0, 255)), max_size=6),
    st.integers(13_000, 60_000),
)
def test_a_window_of_a_damaged_file_gives_our_own_error_or_the_promised_shape(name, changes, length):
    data = bytearray(LARGE[name][:length])
    for at, value in changes:
        data[at] = value
    image = Encoded(bytes(data))
    with contextlib.suppress(DecodeError, LimitExceeded):
        assert image.decode((200, 100, 320, 200)).shape == (*image.size(), 3)


def test_a_window_may_reach_past_the_image():
    image = Encoded(saved(picture(), orientation=7))
    assert np.array_equal(image.decode((-5, -5, 999, 999)), image.decode())


@pytest.mark.parametrize(("min_side", "shrink"), [(999, 1), (79, 1), (78, 2), (39, 4), (19, 8), (1, 8)])
def test_min_side_shrinks_as_far_as_keeps_the_short_side(min_side, shrink):
    drafted = Image.open(io.BytesIO(JPEGS["4:2:0"]))
    drafted.draft(None, (157 // shrink, 203 // shrink))
    assert np.array_equal(Encoded(JPEGS["4:2:0"], min_side=min_side).decode(), np.asarray(drafted))
    assert Encoded(saved(picture(), orientation=6), min_side=min_side).size() == drafted.size


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_an_error_even_where_pillow_was_told_to_fill_in(name, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    for share in (0.01, 0.5, 0.9):
        with pytest.raises(DecodeError, match=r"truncated|damaged"):
            Encoded(FILES[name][: int(len(FILES[name]) * share)]).decode()
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("name", JPEGS)
def test_an_end_marker_does_not_hide_a_cut(name):
    data = JPEGS[name]
    cuts = [int(len(data) * share) for share in (0.5, 0.7, 0.9)]
    if "restarts" in name:
        cuts += [data.rindex(bytes((0xFF, marker))) for marker in range(0xD0, 0xD8)]
    for cut in cuts:
        with pytest.raises(DecodeError, match=r"truncated|damaged"):
            Encoded(data[:cut] + END).decode()


@pytest.mark.parametrize("name", ["4:2:0", "restarts", "progressive", "PNG"])
@pytest.mark.parametrize("shift", [512, -512])
def test_a_lost_or_repeated_sector_is_an_error(name, shift):
    data, middle = FILES[name], len(FILES[name]) // 2
    with pytest.raises(DecodeError):
        Encoded(data[:middle] + data[middle + shift :]).decode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"<html>Not found</html>", "not an image.*<html>"), (saved(picture(), "EPS"), "not an image")],
)
def test_other_files_are_named_for_what_they_are(data, cause):
    with pytest.raises(DecodeError, match=cause):
        Encoded(data).size()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "allowed"), [(16_384, True), (16_385, False), (65_000, False)])
def test_the_pixel_limit_is_checked_from_the_header(side, allowed):
    jpeg = JPEGS["grey"].replace(struct.pack(">HH", 203, 157), struct.pack(">HH", side, side), 1)
    header = b"IHDR" + struct.pack(">II", side, side) + OTHERS["PNG"][24:29]
    png = OTHERS["PNG"][:12] + header + struct.pack(">I", zlib.crc32(header)) + OTHERS["PNG"][33:]
    for data in (jpeg, png):
        if allowed:
            assert Encoded(data).size() == (side, side)
        else:
            with pytest.raises(LimitExceeded, match="268435456 pixels"):
                Encoded(data, min_side=8).decode()


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400, deadline=None, derandomize=True)
@given(
    st.sampled_from([saved(picture(24, 20), kind, 6) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP")]),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_any_damage_gives_our_own_error_or_the_promised_shape(data, changes):
    data = bytearray(data)
    for at, value in changes:
        data[at % len(data)] = value
    image = Encoded(bytes(data))
    with contextlib.suppress(DecodeError, LimitExceeded):
        if np.prod(image.size()) < 1 << 20:
            assert image.decode().shape == (*image.size(), 3)


def real_files(real_data, *folders):
    paths = [path for folder in folders for path in sorted((real_data / folder).rglob("*.*"))]
    assert paths
    return [(path.name, path.read_bytes()) for path in paths]


def test_real_files_of_every_kind_match_pillow(real_data):
    for name, data in real_files(real_data, "jpeg-variants", "other-formats", "pngsuite", "imagefolder-hymenoptera"):
        image = Image.open(io.BytesIO(data))
        expected = np.dstack([np.asarray(image) >> 8] * 3) if image.mode == "I;16" else by_pillow(data)
        assert np.abs(Encoded(data).decode().astype(int) - expected).max() <= 2 * (image.mode == "CMYK"), name


def test_real_photographs_come_upright(real_data):
    upright = Encoded((real_data / "exif-orientation/Portrait_1.jpg").read_bytes(), min_side=300).decode()
    assert upright.shape == (450, 300, 3)
    for name, data in real_files(real_data, "exif-orientation"):
        assert np.abs(Encoded(data, min_side=300).decode().astype(int) - upright).mean() < 3, name


def test_windows_of_real_jpegs_are_exact_and_their_cuts_are_found(real_data):
    for _, data in real_files(real_data, "jpeg-variants") + real_files(real_data, "imagenet")[::10]:
        check_windows(Encoded(data), 3)
        check_windows(Encoded(data, min_side=100), 2)
        with pytest.raises(DecodeError):
            Encoded(data[: len(data) * 9 // 10] + END).decode()
