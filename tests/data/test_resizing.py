from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from ksse.data import Backbone
from ksse.data.network import create_network, resolve
from ksse.data.resizing import DeviceResizer, resize, suits_device
from ksse.features.store import FeatureStore

PHOTO = Image.fromarray(load_sample_image("china.jpg"))


def assert_same_pixels(found, truth):
    difference = np.abs(found.astype(int) - truth.permute(1, 2, 0).numpy())
    assert difference.max() <= 2  # torch and Pillow round each of the two passes differently


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "lanczos"])
def test_every_shape_gets_the_pixels_of_timms_transform(mode, interpolation):
    random = np.random.default_rng(0)
    shapes = [(500, 375), (32, 32), (640, 20), (9, 300), *random.integers(8, 300, (8, 2)).tolist()]
    for shape in shapes:
        size, share = int(random.integers(24, 100)), float(random.choice([0.875, 0.95, 1, 1.15]))
        settings = {"interpolation": interpolation, "crop_mode": mode, "mean": [0.4, 0.5, 0.6]}
        transform = timm.data.create_transform(size, crop_pct=share, normalize=False, **settings)
        image = PHOTO.resize(shape)
        found = resize(Backbone(size=size, crop=share, **settings), image)
        assert_same_pixels(found, transform(image))


@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit", "resnet10t.c3_in1k"])
def test_the_default_is_the_weights_own_preprocessing(name):
    network = create_network(Backbone(name, pretrained=False))
    backbone = resolve(Backbone(name, pretrained=False), network)
    published = timm.data.resolve_model_data_config(network)
    transform = timm.data.create_transform(**published, normalize=False)
    assert_same_pixels(resize(backbone, PHOTO), transform(PHOTO))
    assert (backbone.mean, backbone.std) == (list(published["mean"]), list(published["std"]))


def test_the_whole_image_keeps_its_pixels_and_its_cache(tmp_path):
    whole = Backbone(size=320, crop=None, precision="float32")
    assert np.array_equal(resize(whole, PHOTO), PHOTO.resize((320, 320), Image.Resampling.BICUBIC))
    folder = FeatureStore(tmp_path, whole).folder
    assert folder.name.endswith("4a2614ff8fa77592a4c46862fe8a5732")  # as release 0.1.0 named it
    assert FeatureStore(tmp_path, replace(whole, crop=1.0, crop_mode="center")).folder != folder


@pytest.mark.parametrize("shape", [(32, 32), (64, 41), (17, 60), (8, 8)])
@pytest.mark.parametrize(("mode", "share"), [("center", 0.875), ("center", 1.15), ("squash", 0.95)])
def test_a_device_resizes_small_images_as_timm_does(shape, mode, share):
    backbone = Backbone(size=160, crop=share, crop_mode=mode, interpolation="bicubic")
    transform = timm.data.create_transform(
        160, interpolation="bicubic", crop_pct=share, crop_mode=mode, normalize=False
    )
    images = [PHOTO.resize(shape), PHOTO.rotate(90).resize(shape)]
    assert suits_device(backbone, *shape)
    resized = DeviceResizer(backbone)(torch.from_numpy(np.stack(images)))
    for found, image in zip(resized.numpy(), images, strict=True):
        assert_same_pixels(found, transform(image))
