import copy
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants as hub
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms import functional

from ksse.data import Backbone, Compute, saved_backbone
from ksse.data.fusion import fuse
from ksse.data.images import ImageFiles
from ksse.data.network import create_network, save_backbone
from ksse.errors import InputError
from ksse.features.extract import extract
from tests.data.pictures import TINY, picture, save


def as_if_trained(name, **options):
    """Fresh batch norms do nothing, so folding them wrongly would go unseen."""
    torch.manual_seed(0)
    network = timm.create_model(name, **options).eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for values in (layer.running_var, layer.weight.data):
                values.uniform_(0.5, 1.5)
            for values in (layer.running_mean, layer.bias.data):
                values.normal_(std=0.05)
    return network


def relative_error(found, truth):
    return ((found.double() - truth).norm(dim=1) / truth.norm(dim=1)).max()


@pytest.fixture
def paths(tmp_path):
    return [str(save(picture(str(i), (50 * i, 0, 90)), tmp_path / f"{i}.png")) for i in range(3)]


@pytest.fixture
def features(paths, cache):
    def of(backbone, paths=paths):
        found = extract([ImageFiles(paths, "test")], backbone, cache, Compute("cpu", batch_size=2))
        return found.features(np.arange(len(paths)))

    return of


def plain_timm(network, images, size):
    published = network.pretrained_cfg
    resized = [image.resize((size, size), Image.Resampling.BICUBIC) for image in images]
    batch = torch.stack([functional.to_tensor(image) for image in resized])
    batch = functional.normalize(batch, published["mean"], published["std"]).double()
    with torch.no_grad():
        return network.double().forward_head(network.forward_features(batch), pre_logits=True)


@pytest.mark.parametrize(
    "name",
    [
        *("test_efficientnet", "test_efficientnet_gn", "test_resnet", "test_byobnet"),
        *("test_convnext", "test_nfnet", "test_vit", "tf_mobilenetv3_small_minimal_100"),
    ],
)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_a_fused_network_matches_the_float64_original(name, dtype, bound):
    network = as_if_trained(name, num_classes=0, **({"img_size": 64} if "vit" in name else {}))
    images = torch.randn(2, 3, 64, 64)
    with torch.inference_mode():
        truth = copy.deepcopy(network).double()(images.double())
        fused = fuse(network, torch.device("cpu"), dtype)
        with torch.autocast("cpu", enabled=dtype != torch.float32):
            assert relative_error(fused(images), truth) < bound


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet"])
def test_fusion_leaves_no_batch_norm(name):
    fused = fuse(as_if_trained(name), torch.device("cpu"), torch.float32)
    called = [node for node in fused.graph.nodes if node.op.startswith("call")]
    assert not [node for node in called if "batch_norm" in node.name or "bn" in node.name[-3:]]


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_local_weights_give_timms_own_features_at_its_own_size(tmp_path, paths, features, suffix):
    network, file = as_if_trained("test_efficientnet"), tmp_path / f"weights{suffix}"
    (save_file if suffix == ".safetensors" else torch.save)(network.state_dict(), file)
    found = features(Backbone("test_efficientnet", file, crop=None, precision="float32"))
    truth = plain_timm(network, map(Image.open, paths), 160)
    assert relative_error(found, truth) < 1e-5 < 1e-3 < relative_error(found.roll(1, 0), truth)


def test_a_backbone_that_needs_the_detail_gets_a_large_jpeg_whole(tmp_path, features):
    photo = save(picture("photo", shape=(1280, 1280)), tmp_path / "photo.jpg")
    centre = Image.open(photo).crop((624, 624, 656, 656))
    truth = plain_timm(create_network(TINY).eval(), [centre], 32)
    assert relative_error(features(replace(TINY, crop=32 / 1280), [str(photo)]), truth) < 1e-5


def test_a_saved_backbone_carries_its_preprocessing(tmp_path, features):
    backbone = replace(TINY, size=48, crop=0.8, mean=[0.1, 0.2, 0.3], seed=4)
    save_backbone(tmp_path / "backbone.pt", create_network(backbone), backbone)
    saved = saved_backbone(tmp_path / "backbone.pt", "float32")
    assert torch.equal(features(saved), features(backbone))


def test_unfit_weights_are_refused_not_half_loaded(tmp_path, features):
    weights, file = as_if_trained("test_efficientnet").state_dict(), tmp_path / "weights.pt"
    backbone = replace(TINY, weights_path=file)
    with pytest.raises(InputError, match="does not exist"):
        features(backbone)
    file.write_text("<html>")
    with pytest.raises(InputError, match="weights-only"):
        features(backbone)
    torch.save({key: value for key, value in weights.items() if "stem" not in key}, file)
    with pytest.raises(InputError, match=r"does not hold weights for .*conv_stem"):
        features(backbone)
    torch.save(weights | {"conv_stem.weight": weights["conv_stem.weight"] * torch.nan}, file)
    with pytest.raises(InputError, match="NaN or infinite features"):
        features(backbone)


def test_without_a_network_the_message_says_how_to_supply_weights(tmp_path, features, monkeypatch):
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(InputError, match=r"timm/test_resnet\.r160_in1k.*backbone\.weights_path"):
        features(Backbone("test_resnet.r160_in1k"))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"name": "efficientnet_b44"}, "timm cannot build"),
        ({"name": "local-dir:weights"}, "weights_path"),
        ({"model_kwargs": {"checkpoint_path": "weights.pt"}}, "weights_path"),
        ({"model_kwargs": {"global_pool": ""}, "size": 64}, "one pooled vector"),
        ({"size": 100_000}, "at most 4096"),
        ({"crop": 1.5}, "at most 1"),
        ({"crop": "centre"}, "auto, null or a number"),
        ({"precision": "half"}, "precision must be"),
        ({"pretrained": "no"}, "true or false"),
    ],
)
def test_bad_settings_are_named(features, setting, cause):
    with pytest.raises(InputError, match=cause):
        features(replace(TINY, **setting))


def test_a_gpu_gets_reduced_precision_large_batches_and_decoders(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(48), raising=False)
    compute = Compute(devices=-1)
    assert (compute.processes(), compute.decoders(batches=1000)) == (4, 11)
    assert (compute.fastest_precision(), compute.images_per_batch(320)) == ("float16", 128)
    with pytest.raises(InputError, match="8 GPU"):
        Compute(devices=8).processes()
