import argparse
import logging
import re
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants as hub
from lightning.fabric.utilities import AttributeDict
from omegaconf import OmegaConf
from safetensors.torch import save_file
from timm.data import ImageNetInfo

from ksse import extract_features
from ksse.data import Backbone
from ksse.data.network import create_network, resolve
from ksse.errors import InputError
from ksse.features.classifier import backbone_classifier
from tests.data.pictures import picture
from tests.data.test_backbones import as_if_trained
from tests.data.test_feature_files import Marker

NETWORK = as_if_trained("test_resnet", num_classes=0)
BARE = NETWORK.state_dict()
OTHER = {name: tensor + 1 for name, tensor in BARE.items()}
HEAD = {"fc.0.weight": torch.ones(2, 2), "projection_head.layers.0.weight": torch.ones(2, 2)}


class Munch(dict):
    pass


SETTINGS = {
    "config": Munch(losses=deque([1, 2]), sizes=range(3)),
    "hyper_parameters": AttributeDict(cfg=OmegaConf.create({"lr": [1, 2]}), out=Path("logs")),
    "args": argparse.Namespace(best=np.float64(1), seen=np.arange(2)),
    "optimizer_states": [{"state": defaultdict(dict, {0: {"step": torch.ones(1)}})}],
}


def under(prefix, weights=BARE):
    return {prefix + name: tensor for name, tensor in weights.items()}


@pytest.fixture
def loaded(tmp_path):
    def weights(checkpoint, name="test_resnet", **settings):
        torch.save(checkpoint, tmp_path / "last.ckpt")
        return create_network(Backbone(name, tmp_path / "last.ckpt", **settings)).state_dict()

    return weights


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"state_dict": under("backbone.") | HEAD, "epoch": 3, **SETTINGS},
        {"state_dict": under("module.encoder_q.", BARE | HEAD)},
        {"classy_state_dict": {"base_model": {"model": {"trunk": under("_feature_blocks.")}}}},
        {"model": under("_orig_mod.") | {"queue": torch.ones(4)}},
        {"state_dict": under("backbone.", torch.nn.Sequential(*NETWORK.children()).state_dict())},
        {"state_dict": OTHER, "state_dict_ema": BARE},
        {"models": [BARE, HEAD]},
        under("net.") | under("learner.online_encoder.net."),
    ],
)
def test_the_one_backbone_in_a_checkpoint_is_loaded_and_named(loaded, checkpoint, caplog):
    with caplog.at_level(logging.INFO, "ksse"):
        torch.testing.assert_close(loaded(checkpoint), BARE, rtol=0, atol=0)
    assert f"Took {len(BARE)} tensors under" in caplog.text


def test_two_backbones_are_named_and_a_key_chooses(loaded):
    checkpoint = {"student": under("module.backbone.", OTHER), "teacher": under("backbone.")}
    with pytest.raises(InputError, match=r"'student\.module\.backbone' and 'teacher.*weights_key"):
        loaded(checkpoint)
    torch.testing.assert_close(loaded(checkpoint, weights_key="teacher"), BARE)
    torch.testing.assert_close(loaded(checkpoint, weights_key="student.module.backbone"), OTHER)
    with pytest.raises(InputError, match="nothing under 'pupil'"):
        loaded(checkpoint, weights_key="pupil")


def test_the_key_that_a_refusal_names_chooses_even_within_another(loaded):
    checkpoint = under("backbone.") | under("teacher.backbone.", OTHER)
    torch.testing.assert_close(loaded(checkpoint, weights_key="backbone"), BARE)


def test_a_files_content_decides_its_format(tmp_path):
    save_file(BARE, tmp_path / "blob")
    old = {"state_dict": BARE, **SETTINGS}
    torch.save(old, tmp_path / "old.pth.tar", _use_new_zipfile_serialization=False)
    for name in ("blob", "old.pth.tar"):
        network = create_network(Backbone("test_resnet", tmp_path / name))
        torch.testing.assert_close(network.state_dict(), BARE)


def test_dinov2s_chunked_blocks_load(loaded):
    name, small = "vit_small_patch14_dinov2", {"depth": 2, "embed_dim": 12}
    truth = timm.create_model(name, **small).state_dict()
    chunked = {re.sub(r"^blocks\.(\d)", r"blocks.0.\1", key): t for key, t in truth.items()}
    checkpoint = {"teacher": under("backbone.", chunked | {"mask_token": torch.ones(1, 12)})}
    torch.testing.assert_close(loaded(checkpoint, name, model_kwargs=small), truth)


def test_a_usual_variant_is_refused_with_the_setting_that_loads_it(loaded):
    weights = timm.create_model("test_vit", global_pool="avg", num_classes=0).state_dict()
    with pytest.raises(InputError, match="global_pool=avg"):
        loaded(weights, "test_vit")
    found = loaded(weights, "test_vit", model_kwargs={"global_pool": "avg"})
    torch.testing.assert_close(found, weights)


def test_weights_in_the_hubs_cache_need_no_request(tmp_path, monkeypatch):
    folder = tmp_path / "models--timm--test_resnet.r160_in1k"
    for part in ("refs", "snapshots/abc"):
        (folder / part).mkdir(parents=True)
    (folder / "refs/main").write_text("abc")
    save_file(BARE, folder / "snapshots/abc/model.safetensors")
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("timm.models._hub.hf_hub_download", None)
    network = create_network(Backbone("test_resnet.r160_in1k"))
    torch.testing.assert_close(network.state_dict(), BARE)


def test_part_of_a_backbone_is_never_loaded(loaded):
    with pytest.raises(InputError, match=r"also has layer1\.1"):
        loaded(under("backbone.", BARE | {"layer1.1.conv1.weight": torch.ones(1)}))
    weights = timm.create_model("test_vit").state_dict()
    del weights["norm.bias"]
    with pytest.raises(InputError, match="does not hold weights"):
        loaded(weights, "test_vit", size=32)


def test_a_checkpoints_pickles_are_not_run(loaded, tmp_path):
    marker = Marker(tmp_path / "executed")
    for checkpoint in ({"state_dict": BARE, "callback": marker}, NETWORK):
        with pytest.raises(InputError, match="weights-only"):
            loaded(checkpoint)
    assert not marker.path.exists()


@pytest.mark.parametrize("prefix", ["", "teacher.backbone."])
def test_local_weights_pass_through_timms_filter(loaded, tmp_path, prefix):
    torch.save(weights := timm.create_model("test_vit").state_dict(), tmp_path / "vit.pt")
    overlay = {"file": str(tmp_path / "vit.pt")}
    truth = timm.create_model(
        "test_vit", True, pretrained_cfg_overlay=overlay, img_size=32, num_classes=0
    )
    torch.testing.assert_close(
        loaded(under(prefix, weights), "test_vit", size=32), truth.state_dict()
    )


def test_a_hub_name_gets_advice_that_works_offline(loaded, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
    torch.testing.assert_close(loaded(BARE, "hf-hub:timm/test_resnet.r160_in1k"), BARE)
    with pytest.raises(InputError, match=r"hf download lab/net.*config\.json"):
        loaded(BARE, "hf-hub:lab/net")


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext"])
def test_the_backbones_classifier_gives_its_logits_on_cached_features(tmp_path, cache, name):
    network, synsets = as_if_trained(name), ImageNetInfo().label_names()
    torch.nn.init.normal_(network.get_classifier().bias)
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    backbone = Backbone(name, tmp_path / "weights.pt", precision="float32")
    described = resolve(backbone, create_network(backbone)).description()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    images = [picture(str(i)) for i in range(2)]
    features = torch.from_numpy(extract_features(images, backbone, transform, cache_dir=cache))
    logits = network(torch.stack([transform(image) for image in images]))
    for _ in range(2):  # computed, and then cached
        classes = [synsets[951], f"{synsets[151]}-Chihuahua", "Great_White_Shark"]
        weight, bias = backbone_classifier(described, classes, cache)
        torch.testing.assert_close(
            features @ weight.T + bias, logits[:, [951, 151, 2]], atol=1e-4, rtol=1e-4
        )
    for classes in (["lemon", "crane"], ["lemon", "unicorn"], ["lemon", synsets[951]], ["0", "1"]):
        assert backbone_classifier(described, classes, cache) is None
    torch.save(create_network(backbone).state_dict(), tmp_path / "weights.pt")
    assert backbone_classifier(described, synsets[:2], cache) is None
