"""`ksse.extract_features`, and a user's own modules and data sets."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from ksse import extract_features, load_model
from ksse.data import Backbone, TorchDataset, list_images
from ksse.data.own_modules import require_trust
from ksse.errors import InputError
from tests.data.pictures import CLASSES, TINY, TINY_OVERRIDES, assert_same_sets, stored_keys

TRANSFORM = transforms.Compose([transforms.Resize((12, 12)), transforms.ToTensor()])
BASELINES = [f"methods.{name}=null" for name in ("ksse", "ksse_inductive", "self_consistent")]


class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.Dropout())
        self.gain = 1.0

    def forward(self, images):
        return self.gain * self.layers(images).mean((2, 3), keepdim=True)


@pytest.fixture(autouse=True)
def own_cache(cache, monkeypatch):
    monkeypatch.setenv("KSSE_CACHE_DIR", str(cache))


@pytest.fixture
def paths(root):
    return list_images(root / "test")


def plain_loop(network, paths, transform=TRANSFORM):
    batch = torch.stack([transform(Image.open(path)) for path in paths])
    return network.eval()(batch).detach().flatten(1).numpy()


def test_every_form_of_input_gives_the_runs_features_in_input_order(root, paths, clean):
    truth, opened = clean.test.features.numpy(), [Image.open(path) for path in paths]
    array = np.stack(opened)
    tensor = torch.from_numpy(array).permute(0, 3, 1, 2)
    for images in (
        *(root / "test", paths, np.array(paths), iter(paths), opened, array, array / 255, tensor),
        TensorDataset(tensor, torch.zeros(6)),
        [{"image": {"bytes": Path(path).read_bytes(), "path": None}} for path in paths],
        ImageFolder(root / "test"),
        ImageFolder(root / "test", transforms.ToTensor()),
    ):
        assert np.array_equal(extract_features(images, TINY), truth)
    assert np.array_equal(extract_features([paths[4], paths[0], opened[4]], TINY), truth[[4, 0, 4]])
    for one in (paths[2], opened[2], array[2]):
        assert np.array_equal(extract_features(one, TINY), truth[2:3])


def test_python_and_the_commands_share_their_cache(root, paths, load, cache):
    extract_features(paths, TINY)
    load(root)
    assert len(stored_keys(cache)) == 24


def test_an_own_module_gives_a_plain_loops_features_and_is_left_as_it_was(root, paths):
    network = Net()
    network(torch.rand(2, 3, 8, 8)).sum().backward()
    network.layers[1].eval()
    found = extract_features(paths, network, TRANSFORM)
    assert network.training and not network.layers[1].training
    assert all(p.requires_grad and p.grad is not None for p in network.parameters())
    np.testing.assert_allclose(found, plain_loop(network, paths), atol=1e-6)
    assert np.array_equal(extract_features(ImageFolder(root / "test", TRANSFORM), network), found)


class Ending(Net):
    def __init__(self, last):
        super().__init__()
        self.last = last

    def forward(self, images):
        return self.last(self.layers(images))


@pytest.mark.parametrize(
    "last",
    [
        lambda maps: maps.mean((2, 3), keepdim=True).squeeze(),
        lambda maps: maps.view(6 * len(maps), -1).mean(1).view(-1, 6),
        lambda maps: {"last_hidden_state": maps, "pooler_output": maps.mean((2, 3))},
    ],
)
def test_an_own_module_may_end_as_people_end_them(paths, last):
    network, plain = Ending(last), Net()
    plain.load_state_dict(network.state_dict())
    found = extract_features(paths, Backbone(module=network, size=12), batch_size=1)
    truth = extract_features(paths, Backbone(module=plain, size=12))
    np.testing.assert_allclose(found, truth, atol=1e-6)


def test_no_change_to_a_module_or_transform_gives_stale_features(paths, cache):
    network, scale = Net(), [1]

    def transform(image):
        return scale[0] * TRANSFORM(image)

    changes = [
        lambda: None,
        lambda: scale.insert(0, 2),
        lambda: network.layers[0].bias.data.add_(1),
        lambda: setattr(network, "gain", 3.0),
        lambda: network.register_forward_hook(lambda module, inputs, output: -output),
    ]
    for number, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            found = extract_features(paths, network, transform)
            np.testing.assert_allclose(found, plain_loop(network, paths, transform), atol=1e-5)
        assert len(stored_keys(cache)) == 6 * number


def test_a_transform_may_be_random_or_keep_each_images_size(paths):
    assert extract_features(paths, Net(), lambda image: torch.rand(3, 8, 8)).shape == (6, 6)
    images, network = [Image.open(paths[0]).resize((n, n)) for n in (9, 14, 9)], Net().eval()
    truth = [network(transforms.ToTensor()(image)[None]).detach().flatten() for image in images]
    np.testing.assert_allclose(
        extract_features(images, network, transforms.ToTensor()), truth, atol=1e-6
    )


@pytest.mark.parametrize(
    ("images", "settings", "cause"),
    [
        ([], {}, "no images"),
        (["nowhere.png"], {}, "nowhere.png"),
        (np.zeros((4, 8)), {}, "array of images"),
        (np.full((2, 8, 8, 3), 9.5), {}, "values from 9.5"),
        (torch.zeros(3, 8, 8), {}, "one image or three"),
        (DataLoader([1]), {}, "dataset"),
        ([None], {}, "NoneType"),
        (np.zeros((1, 8, 8)), {"transform": transforms.Resize(4)}, "ToTensor"),
        (np.zeros((1, 8, 8)), {"backbone": nn.Identity()}, "one pooled vector"),
        (np.zeros((1, 8, 8)), {"backbone": nn.Linear(2, 2)}, "fails on an input"),
        (np.zeros((1, 8, 8)), {"backbone": Net}, "timm name or an nn.Module"),
    ],
)
def test_bad_input_is_named(images, settings, cause):
    with pytest.raises(InputError, match=cause):
        extract_features(images, **{"backbone": TINY} | settings)


def test_datasets_give_what_their_folders_give(root, load, clean):
    train, test = ImageFolder(root / "train"), ImageFolder(root / "test")
    assert_same_sets(load(TorchDataset(Subset(train, range(18)), test=test)), clean)
    (root / "test/cat").rename(root / "cat")
    assert load(TorchDataset(train, test=ImageFolder(root / "test"))).test.labels.tolist() == [
        1,
        1,
        2,
        2,
    ]


@pytest.mark.parametrize(
    "backbone",
    [
        f"_target_: {__name__}.Net\nwidth: 5",
        f"_target_: ksse.data.Backbone\nmodule: {{_target_: {__name__}.Net, width: 5}}\n"
        "transform: {_target_: torchvision.transforms.ToTensor}",
    ],
)
def test_an_own_module_and_dataset_plug_into_a_run_and_its_model(ksse, root, tmp_path, backbone):
    data = f"_target_: torchvision.datasets.ImageFolder\nroot: {root / 'train'}"
    for group, text in {"backbone": backbone, "data": data}.items():
        (tmp_path / "mine" / group).mkdir(parents=True)
        (tmp_path / "mine" / group / "own.yaml").write_text(text)
    ksse("-cd", "mine", "backbone=own", "data=own", *BASELINES, "hydra.run.dir=run").succeeded()
    assert json.loads((tmp_path / "run/results.json").read_text())["data"]["channels"] == 5
    truth = [name for name in CLASSES for _ in range(2)]
    rows = csv.DictReader(io.StringIO(ksse("predict", "run", root / "test").succeeded().out))
    assert [row["class"] for row in rows] == truth
    assert load_model(tmp_path / "run").predict(root / "test").tolist() == truth


def test_the_shipped_dataset_config_takes_a_target(ksse, root):
    data = [
        "data.train._target_=torchvision.datasets.ImageFolder",
        f"+data.train.root={root / 'train'}",
    ]
    assert "18 train" in ksse("extract", "data=dataset", *data, *TINY_OVERRIDES).succeeded().out


def test_a_model_file_calls_only_network_builders_and_the_users_own_code():
    for target in ("torch.nn.Sequential", "torchvision.models.resnet18", "timm.create_model"):
        require_trust({"module": {"_target_": target}})
    for target in ("pathlib.Path", "torch.hub.load", f"{__name__}.json.loads", "ksse.load_model"):
        with pytest.raises(InputError, match="--trust-code"):
            require_trust(
                {"module": {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": target}]}}
            )
