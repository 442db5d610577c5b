import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from ksse import extract_features, load_model
from ksse.data.decoding import Scale, check_header, decode
from ksse.data.survey import FILE_DIGESTS
from ksse.errors import InputError
from ksse.storage import Format
from tests.data.pictures import TINY, TINY_OVERRIDES, noted, save

PICTURES = np.random.default_rng(0).integers(0, 256, (6, 8, 8), dtype=np.uint8)
PICTURES[::2] //= 4  # dim ones, which a scale for each image would brighten


def files(folder, stack, suffix="png"):
    return [
        save(Image.fromarray(p), folder / "ab"[i % 2] / f"{i}.{suffix}")
        for i, p in enumerate(stack)
    ]


@pytest.mark.parametrize(
    ("bits", "suffix"), [(8, "png"), (10, "tif"), (12, "png"), (14, "pgm"), (16, "png")]
)
def test_a_set_of_deep_images_gives_its_8_bit_features(tmp_path, cache, bits, suffix):
    plain, deep = PICTURES.copy(), PICTURES.astype(np.uint16) << (bits - 8)
    plain[0, 0, 0], deep[0, 0, 0] = 255, 65_535  # a dead pixel
    truth = extract_features(plain, TINY, cache_dir=cache)
    for images in (files(tmp_path, deep, suffix), deep):
        assert np.array_equal(extract_features(images, TINY, cache_dir=cache), truth)


def test_a_deep_image_found_late_puts_the_whole_set_on_its_scale(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("ksse.data.survey.READ_AHEAD_BYTES", 0)
    found = extract_features(
        files(tmp_path, PICTURES.astype(np.uint16) << 4), TINY, cache_dir=cache
    )
    assert np.array_equal(found, extract_features(PICTURES, TINY, cache_dir=cache))


def colour_png(pixels):
    """Pillow cannot write 16 bits a colour."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    kind = {2: 4, 3: 2, 4: 6}[pixels.shape[2]]
    header = b"IHDR" + struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, kind, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return io.BytesIO(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + rows) + chunk(b"IEND"))


@pytest.mark.parametrize(("colours", "alpha"), [(3, False), (3, True), (1, True)])
def test_deep_colour_keeps_its_low_bits(colours, alpha):
    plain = np.dstack(PICTURES[1 : 1 + colours])
    file = colour_png(np.dstack([plain.astype(int) << 4, *[np.full((8, 8), 65_535)] * alpha]))
    assert check_header(file) == (int(plain.min()) << 4, int(plain.max()) << 4, 1)
    assert np.array_equal(decode(file, scale=Scale(12)), np.broadcast_to(plain, (8, 8, 3)))


def test_one_bright_image_does_not_blacken_the_rest_unasked(tmp_path, load):
    deep = PICTURES.astype(np.uint16) << 2
    deep[1] <<= 6
    files(tmp_path / "set", np.concatenate([deep, deep + 1]))
    with pytest.raises(InputError, match=r"nearly black; set backbone\.bit_depth"):
        load(tmp_path / "set")
    assert noted(load(tmp_path / "set", replace(TINY, bit_depth=10)), "2 image(s)", "clipped")


def test_a_few_images_that_come_out_dark_are_noted(tmp_path, load):
    deep = np.concatenate([(PICTURES.astype(np.uint16) << 8) + i for i in range(3)])
    deep[1] >>= 4
    files(tmp_path / "set", deep)
    assert noted(load(tmp_path / "set"), "1 16-bit image(s) are nearly black")


def test_file_digests_of_version_2_forget_only_deep_files(tmp_path):
    record = {"peaks": torch.tensor([0, 4095]), "pages": torch.tensor([3, 1])}
    Format("ksse-file-digests", 2).save(tmp_path / "files.pt", record)
    assert FILE_DIGESTS.load(tmp_path / "files.pt")["pages"].tolist() == [3, 0]


@pytest.mark.parametrize("offset", [0, 32_768])
def test_a_model_remembers_its_scale(ksse, tmp_path, cache, offset):
    deep = (PICTURES.astype(np.uint16) << 4) + offset
    dim = files(tmp_path / "set", np.concatenate([deep + i for i in range(4)]))[0]
    heads = [f"methods.{name}=null" for name in ("ksse", "ksse_inductive", "self_consistent")]
    ksse("data=folder", "data.path=set", *TINY_OVERRIDES, *heads, "hydra.run.dir=run").succeeded()
    alone = load_model(tmp_path / "run").queries(dim).features
    assert np.array_equal(alone, extract_features(PICTURES[:1], TINY, cache_dir=cache))
