import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image
from torchvision.transforms import v2

from ksse.data import Backbone
from ksse.data.images import ImageArray, ImageFiles
from ksse.data.views.augmentation import Augmentation
from ksse.data.views.batches import TrainingPairs, ViewReader
from ksse.data.views.rendering import RawViews, render
from ksse.errors import InputError

F = v2.functional
CHANGES = [F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue]


def with_torchvision(pixels, view, box, size):
    image = F.resized_crop(pixels / 255, *box.tolist(), [size, size])
    if view["flip"]:
        image = F.horizontal_flip(image)
    for kind in view["order"][view["order"] >= 0]:
        image = CHANGES[kind](image, float(view["factors"][kind]))
    if view["grayscale"]:
        image = F.rgb_to_grayscale(image, len(image))
    if view["blur"]:
        image = F.gaussian_blur(image, 2 * max(1, size // 20) + 1, float(view["blur"]))
    return image


@pytest.mark.parametrize(
    ("shape", "size"), [((3, 32, 32), 32), ((1, 28, 28), 28), ((3, 50, 37), 16), ((3, 9, 20), 41)]
)
def test_every_view_equals_torchvision_with_the_same_settings(shape, size):
    random = np.random.default_rng(size)
    pixels = torch.from_numpy(random.integers(256, size=(60, *shape), dtype=np.uint8))
    pixels[:10] = pixels[:10] // 128 * 255  # pure colours, black and white
    pixels[10:15] = pixels[10:15, :1]
    augmentation = Augmentation(jitter=(0.8, 0.8, 0.8, 0.5), blur_probability=0.5)
    views = augmentation.draw(random, (60,))
    boxes = augmentation.boxes(views, *shape[1:])
    with torch.autocast("cpu", torch.bfloat16):
        found = render(RawViews(pixels, views, boxes), size)
    expected = [with_torchvision(*case, size) for case in zip(pixels, views, boxes, strict=True)]
    torch.testing.assert_close(found, torch.stack(expected), atol=5e-5, rtol=0)


def assert_same_distribution(ours, theirs):
    assert scipy.stats.ks_2samp(ours, theirs, axis=0, method="asymp").pvalue.min() > 1e-3


@pytest.mark.parametrize("shape", [(32, 32), (20, 75), (200, 3)])
def test_crops_are_distributed_as_torchvisions(shape):
    torch.manual_seed(0)
    crop, image = v2.RandomResizedCrop(8, scale=(0.2, 1)), torch.empty(3, *shape)
    theirs = [list(crop.make_params([image]).values()) for _ in range(2000)]
    augmentation = Augmentation()
    ours = augmentation.boxes(augmentation.draw(np.random.default_rng(0), (20_000,)), *shape)
    assert_same_distribution(ours, np.array(theirs))
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= shape).all()


def test_colours_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    jitter = v2.ColorJitter(1.5, 0.4, 0.2, 0.1)
    theirs = [list(jitter.make_params([]).values()) for _ in range(2000)]
    augmentation = Augmentation(jitter=(1.5, 0.4, 0.2, 0.1), blur_probability=0.3)
    views = augmentation.draw(np.random.default_rng(0), (20_000,))
    jittered = views["order"][:, 0] >= 0
    assert_same_distribution(views["factors"], np.array([row[1:] for row in theirs]))
    assert_same_distribution(views["order"][jittered], np.array([r[0].tolist() for r in theirs]))
    events = np.array([views["flip"], jittered, views["grayscale"], views["blur"] > 0])
    np.testing.assert_allclose(events.mean(1), [0.5, 0.8, 0.2, 0.3], atol=0.015)
    np.testing.assert_allclose(np.corrcoef(events), np.eye(4), atol=0.03)


def reader(images, size, **settings):
    return ViewReader(
        images, Backbone(size=size, crop=None, interpolation="bicubic"), Augmentation(**settings)
    )


def test_files_and_arrays_give_the_same_views(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(5, 24, 24, 3), dtype=np.uint8)
    paths = [str(tmp_path / f"{row}.png") for row in range(5)]
    for image, path in zip(pixels, paths, strict=True):
        Image.fromarray(image).save(path)
    array, files = reader(ImageArray(pixels, ""), 24), reader(ImageFiles(paths, ""), 24)
    rows, views = np.array([4, 0, 2]), array.augmentation.draw(np.random.default_rng(1), (2, 3))
    assert torch.equal(array.plain(rows).pixels, files.plain(rows).pixels)
    rendered = [render(source.augmented(rows, views), 24) for source in (array, files)]
    torch.testing.assert_close(*rendered, atol=4 / 255, rtol=0)  # Pillow rounds to 8 bits.


def test_an_epoch_pairs_each_image_with_itself_once_however_many_ranks_share_it():
    numbered = ImageArray(np.arange(20, dtype=np.uint8).repeat(16).reshape(20, 4, 4), "")

    def batch(step, share=slice(None)):
        raw = TrainingPairs(reader(numbered, 4), np.arange(8, 20), 6, 0, share)[step]
        return raw.pixels[:, 0, 0, 0].view(2, -1), raw.views.reshape(2, -1)

    first, second = (torch.cat([batch(step)[0] for step in steps], 1) for steps in [(0, 1), (2, 3)])
    assert torch.equal(first[0], first[1])
    assert sorted(first[0].tolist()) == sorted(second[0].tolist()) == list(range(8, 20))
    assert not torch.equal(first, second)
    images, views = batch(3)
    assert len(np.unique([views["corner"], batch(2)[1]["corner"]])) == 48
    share = batch(3, slice(1, None, 2))
    assert torch.equal(share[0], images[:, 1::2]) and np.array_equal(share[1], views[:, 1::2])


@pytest.mark.parametrize(
    "setting",
    [
        {"crop_scale": [0.5, 2]},
        {"crop_scale": 0.2},
        {"crop_ratio": [2, 1]},
        {"flip_probability": -1},
        {"jitter": [0.4, 0.4, 0.4, 0.6]},
        {"blur_probability": "yes"},
    ],
)
def test_impossible_settings_are_named(setting):
    with pytest.raises(InputError, match=f"augmentation.{next(iter(setting))} "):
        Augmentation(**setting)
