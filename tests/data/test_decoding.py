import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ksse.data import decoding
from ksse.data.decoding import UnreadableImageError, check_header, decode
from tests.data.pictures import picture

COLOUR = np.asarray(picture("colour", (150, 70, 0)))
GREY = np.arange(240, dtype=np.uint8).reshape(12, 20)


def saved(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file


def pixels(file, **options):
    image = decode(file, **options)
    assert image.mode == "RGB"
    return np.asarray(image)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("RGB", "PNG"),
        ("RGB", "BMP"),
        ("RGB", "PPM"),
        ("RGBA", "PNG"),
        ("RGBA", "TIFF"),
        ("CMYK", "TIFF"),
    ],
)
def test_colour_modes_give_the_same_pixels(mode, kind):
    assert np.array_equal(pixels(saved(Image.fromarray(COLOUR).convert(mode), kind)), COLOUR)


@pytest.mark.parametrize(
    ("image", "kind"),
    [
        (GREY, "PNG"),
        (Image.fromarray(GREY).convert("LA"), "PNG"),
        (Image.fromarray(GREY).convert("P"), "PNG"),
        (Image.fromarray(GREY).convert("P"), "GIF"),
        (GREY.astype(np.uint16) * 257, "PNG"),
        (GREY.astype(np.uint16) * 256, "TIFF"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (GREY.astype(np.uint16) * 257, "PPM"),
        (GREY.astype(np.float32) / 255, "TIFF"),
    ],
)
def test_grey_palette_and_deep_images_give_the_same_pixels(image, kind):
    assert np.array_equal(pixels(saved(image, kind)), np.dstack([GREY] * 3))


def test_a_cmyk_jpeg_is_not_inverted():
    flat = Image.new("RGB", (16, 16), (200, 60, 20))
    assert np.allclose(pixels(saved(flat.convert("CMYK"), "JPEG")), (200, 60, 20), atol=3)


def test_transparent_parts_are_white_whatever_colour_they_hide():
    hidden = np.dstack([COLOUR, np.zeros(COLOUR.shape[:2], np.uint8)])
    assert (pixels(saved(hidden, "PNG")) == 255).all()


def test_values_of_unknown_range_are_refused_not_clipped():
    with pytest.raises(UnreadableImageError, match="no known range"):
        decode(saved(GREY.astype(np.float32) * 9, "TIFF"))


# How the EXIF standard says that an upright picture is stored under each orientation.
STORED = {
    1: COLOUR,
    2: COLOUR[:, ::-1],
    3: COLOUR[::-1, ::-1],
    4: COLOUR[::-1],
    5: COLOUR.swapaxes(0, 1),
    6: np.rot90(COLOUR),
    7: COLOUR[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(COLOUR, -1),
}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_undone(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(
        pixels(saved(STORED[orientation], kind, exif=exif, lossless=True)), COLOUR
    )


def test_odd_exif_tags_do_not_cost_the_image_or_its_rotation():
    turned = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    assert np.array_equal(pixels(saved(STORED[6], "PNG", exif=exif)), COLOUR)
    assert np.array_equal(pixels(saved(COLOUR, "PNG", exif=b"Exif\0\0rubbish!")), COLOUR)


def test_a_large_jpeg_is_reduced_while_decoding_unless_it_is_wanted_whole():
    photo = saved(Image.fromarray(COLOUR).resize((1600, 1280)), "JPEG")
    whole = decode(photo, full_size=True)
    assert whole.size == (1600, 1280)
    assert np.abs(pixels(photo) - np.asarray(whole.reduce(2), float)).mean() < 1


def png_that_claims(width, height):
    content = bytearray(saved(GREY, "PNG").getvalue())
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return io.BytesIO(content)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(13_300, 13_300), (60_000, 60_000), (70_000, 1)])
def test_too_many_pixels_are_refused_from_the_header(size):
    check_header(png_that_claims(13_000, 13_000))
    with pytest.raises(UnreadableImageError, match="limit of 175,000,000 pixels"):
        check_header(png_that_claims(*size))


def test_an_image_that_cannot_fit_in_memory_is_refused_before_decoding(monkeypatch):
    monkeypatch.setattr("ksse.memory._room", lambda: 10**8)
    with pytest.raises(UnreadableImageError, match=r"decoding it would take 1\.0 GB"):
        decode(png_that_claims(8000, 8000))


def test_too_many_bytes_are_refused_unread(tmp_path):
    with (tmp_path / "sparse.png").open("wb+") as file:
        file.write(saved(GREY, "PNG").getvalue())
        file.truncate(decoding.MAX_FILE_BYTES + 1)
    with pytest.raises(UnreadableImageError, match="bytes"):
        decoding.read_image_file(str(tmp_path / "sparse.png"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"])
def test_half_a_file_is_never_filled_in(kind):
    content = saved(picture("half", shape=(64, 64)), kind).getvalue()
    with pytest.raises(UnreadableImageError):
        decode(io.BytesIO(content[: len(content) // 2]))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["PNG", "JPEG", "WEBP"]), st.integers(0, 150), st.binary(max_size=3))
def test_damage_gives_an_image_or_a_reason(kind, place, damage):
    content = saved(COLOUR, kind).getvalue()
    try:
        assert decode(io.BytesIO(content[:place] + damage + content[place + 1 :])).mode == "RGB"
    except UnreadableImageError as error:
        assert str(error)
