"""Pictures that are too large to send as they are. The limits are lowered, so that the pictures can be small."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from inferq_shared import pictures
from inferq_shared.errors import InferqError
from inferq_shared.protocol.text import attachments
from inferq_shared.protocol.text.attachments import frames, image_part, user_message
from tabular import image_of


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(attachments, "MAX_IMAGE_BYTES", 100)
    monkeypatch.setattr(pictures, "MAX_REDUCED_PIXELS", 5000)
    monkeypatch.setattr(pictures, "_BAND_PIXELS", 5000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20_000)


def red_cornered():
    image = Image.new("RGB", (401, 299), "blue")
    image.paste("red", (0, 0, 100, 100))
    return image


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize("suffix", ["jpg", "tif", "png", "webp"])
def test_a_large_photo_is_reduced_and_upright(tmp_path, low_limits, suffix, orientation):
    upright = red_cornered()
    upright.getexif()[274] = orientation
    upright.save(path := tmp_path / f"a.{suffix}", exif=upright.getexif())
    sent, expected = image_of(image_part(path)), ImageOps.exif_transpose(upright)
    assert 1250 < sent.width * sent.height <= 5000
    assert (sent.width > sent.height, dict(sent.getexif())) == (expected.width > expected.height, {})
    assert np.abs(np.asarray(sent, int) - np.asarray(expected.resize(sent.size), int)).mean() < 8
    assert Image.MAX_IMAGE_PIXELS == 20_000


@pytest.mark.parametrize(
    ("mode", "colour", "grey"), [("I;16", 0x8000, 128), ("RGBA", (0, 0, 0, 0), 255), ("1", 1, 255)]
)
def test_reducing_keeps_a_pictures_look(tmp_path, low_limits, mode, colour, grey):
    Image.new(mode, (400, 300), colour).save(tmp_path / "a.tif")
    assert image_of(image_part(tmp_path / "a.tif")).getpixel((5, 5)) == (grey,) * 3


@pytest.mark.parametrize(("name", "options"), [("a.tif", {}), ("a.jpg", {"progressive": True})])
def test_only_a_baseline_jpeg_is_reduced_in_less_memory_than_its_pixels(
    tmp_path, low_limits, monkeypatch, name, options
):
    monkeypatch.setattr(pictures, "MAX_DECODING_BYTES", 401 * 299)
    red_cornered().save(tmp_path / "baseline.jpg")
    assert image_of(image_part(tmp_path / "baseline.jpg")).size == (51, 38)
    red_cornered().save(tmp_path / name, **options)
    with pytest.raises(InferqError, match="of memory"):
        image_part(tmp_path / name)


def test_a_chat_gets_every_page_of_a_tiff_but_not_its_thumbnail(tmp_path):
    first, thumbnail, second = (Image.new("L", (4, 4), grey) for grey in (10, 20, 30))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=[thumbnail, second])
    assert [image_of(part).getpixel((0, 0))[0] for part in user_message([path])["content"]] == [10, 30]
    first.save(path, save_all=True, append_images=[thumbnail])
    assert frames(path) == [None]
