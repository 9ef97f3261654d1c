"""Pictures are decoded and prepared as Pillow does it, and a bad one is named."""

import io
import json
import struct

import cotan
import numpy as np
import pytest
from picture_files import IMAGENET, PROCESSORS, encoded, noise, of_every_kind, png
from PIL import Image, ImageOps

FILES = of_every_kind()
JPEG, PNG = encoded(noise(64, 64), "JPEG"), encoded(noise(64, 64), "PNG")


@pytest.fixture
def load(tmp_path):
    def run(data):
        (tmp_path / "picture").write_bytes(data)
        return np.asarray(cotan.load_picture(tmp_path / "picture"))

    return run


def in_pillow(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


def assert_levels(got, expected, within):
    assert got.shape == expected.shape
    assert np.abs(got.astype(float) - expected).max() <= within


def prepared(picture, seed=None, **settings):
    """In levels, and with the channels last."""
    result = cotan.prepare_picture(picture, cotan.PictureSettings(scale=1, **settings), seed)
    return np.asarray(result).transpose(1, 2, 0)


@pytest.mark.parametrize("name", FILES)
def test_every_kind_is_decoded_upright_and_on_white(load, name):
    assert_levels(load(FILES[name]), in_pillow(FILES[name]), 1)


def test_deep_grey_is_scaled_and_not_clipped(load):
    levels = noise(5, 7, 1)
    assert_levels(load(encoded(levels[..., 0] * np.uint16(257), "PNG")), levels.repeat(3, 2), 0)


def test_exif_is_found_after_other_metadata(load):
    xmp = b"http://ns.adobe.com/xap/1.0/\0\xff\xd9"
    data = b"\xff\xd8\xff\xe1" + struct.pack(">H", len(xmp) + 2) + xmp + FILES["turn6.jpg"][2:]
    assert_levels(load(data), load(FILES["turn6.jpg"]), 0)


HARMLESS = {
    "a video at the end": JPEG + b"ftypmp42\xff\xda",
    "bytes between segments": JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "a later JFIF": JPEG.replace(b"JFIF\0\1", b"JFIF\0\2"),
    "a phone's scan header": JPEG.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00"),
}


@pytest.mark.parametrize("flaw", HARMLESS)
def test_a_flaw_that_costs_no_pixels_is_accepted(load, flaw):
    assert HARMLESS[flaw] != JPEG
    assert_levels(load(HARMLESS[flaw]), load(JPEG), 0)


def with_size(jpeg, side):
    at = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:at] + struct.pack(">HH", side, side) + jpeg[at + 4 :]


DAMAGED = {
    "short jpeg": (JPEG[:-500], "cut short"),
    "short and flawed": (HARMLESS["a later JFIF"][:-500], "cut short"),
    "hole": (JPEG[:-1500] + JPEG[-2:], "premature end"),
    "no frame": (b"\xff\xd8\xff\xd9", "cannot be decoded"),
    "boasting jpeg": (with_size(JPEG, 16000), "cannot hold 16000 x 16000"),
    "huge jpeg": (with_size(JPEG, 60000), "past the limit"),
    "scans": (JPEG[:-2] + b"\xff\xda\0\2" * 100 + JPEG[-2:], "101 scans"),
    "short png": (PNG[:-500], "cut short"),
    "flipped png": (PNG[:500] + bytes([PNG[500] ^ 1]) + PNG[501:], "cannot be decoded"),
    "huge png": (png(noise(1, 1), size=(2**31 - 1, 2**31 - 1)), "past the limit"),
    "empty": (b"", "an empty file"),
    "page": (b"<!DOCTYPE html>", "a web page"),
    "gif": (encoded(noise(4, 4), "GIF"), "GIF"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_bad_file_is_named_with_its_fault(load, damage):
    data, cause = DAMAGED[damage]
    with pytest.raises(cotan.Error, match=f"picture: .*{cause}"):
        load(data)


@pytest.mark.parametrize("filter", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("shape", [(1, 1), (9, 14), (36, 36), (311, 197), (41, 907)])
def test_resizing_is_pillows(filter, shape):
    picture = np.where(noise(*shape) > 127, np.uint8(255), np.uint8(0))  # on which filters overshoot the most
    size = [36 * side // min(shape) for side in shape]
    top, left = (size[0] - 31) // 2, (size[1] - 28) // 2
    expected = np.asarray(Image.fromarray(picture).resize(size[::-1], Image.Resampling[filter.upper()]))
    got = prepared(picture, height=31, width=28, shortest_edge=36, filter=filter)
    assert_levels(got, expected[top : top + 31, left : left + 28], 0)


def test_channels_are_scaled_and_normalised():
    picture = noise(4, 5)
    settings = cotan.PictureSettings(4, 5, mean=IMAGENET["image_mean"], deviation=IMAGENET["image_std"])
    expected = (picture / 255 - settings.mean) / settings.deviation
    np.testing.assert_allclose(cotan.prepare_picture(picture, settings), expected.transpose(2, 0, 1), atol=1e-6)


def crop_of(seed, **settings):
    """The first and last row and column that a random crop takes, of a picture whose levels are their places."""
    ramps = np.stack([*np.mgrid[:120, :240], np.zeros((120, 240))], 2).astype(np.uint8)
    result = prepared(ramps, seed, height=240, width=240, filter="nearest", **settings)
    return [*result[[0, -1], 0, 0], *result[0, [0, -1], 1]]


def test_random_crops_are_mild_and_cover_the_picture():
    top, bottom, left, right = np.array([crop_of(seed, shortest_edge=256) for seed in range(100)]).T
    for sides in (bottom - top, abs(right - left)):
        assert 89 <= sides.min() < 93 and 116 < sides.max() <= 120
    assert 35 < (left > right).sum() < 65
    assert min(*left, *right) < 10 and max(*left, *right) > 230
    *_, left, right = np.array([crop_of(seed) for seed in range(20)]).T
    assert abs(right - left).min() >= 179, "a model that stretches sees most of the width"


def test_a_seed_gives_the_same_crop_everywhere():
    assert [crop_of(seed, shortest_edge=256) for seed in (0, 2**64 - 1)] == [[4, 119, 72, 190], [0, 119, 62, 180]]


@pytest.mark.parametrize("name", PROCESSORS)
def test_settings_are_read_and_written(name):
    config, meaning = PROCESSORS[name]
    settings = cotan.PictureSettings.parse(json.dumps(config))
    assert settings.json() == cotan.PictureSettings(**meaning).json()
    assert cotan.PictureSettings.parse(settings.json()) == settings


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"do_flip_channel_order": True}, '"do_flip_channel_order"'),
        ({"image_processor_type": "LevitImageProcessor"}, '"LevitImageProcessor"'),
        ({"size": {"shortest_edge": 256, "longest_edge": 512}}, '"longest_edge"'),
        ({"size": {"max_height": 9, "max_width": 9}}, '"max_height"'),
        ({"size": 100}, "does not fit"),
        ({"size": 10**9}, "from 1 to 8192"),
        ({"size": "large"}, '"size"'),
        ({"resample": 5}, '"resample"'),
        ({"do_resize": False}, '"do_resize"'),
        ({"do_center_crop": False}, '"do_center_crop"'),
        ({"image_mean": [0.5]}, "1 channels"),
        ({"image_std": 0}, "deviation of 0"),
        ({"image_processor_type": None, "image_mean": None}, '"image_mean"'),
        ({"image_processor_type": None, "size": 256}, '"image_processor_type" is missing'),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(change, message):
    with pytest.raises(cotan.Error, match=message):
        cotan.PictureSettings.parse(json.dumps(PROCESSORS["dinov2"][0] | change))


@pytest.mark.parametrize("picture", [noise(4, 4, 4), noise(0, 4), np.zeros((4, 4, 3), np.float32)])
def test_only_bytes_in_rgb_are_prepared(picture):
    with pytest.raises(cotan.Error, match=r"a picture is u8\[height,width,3\]"):
        prepared(picture)
