"""Every shipped config composes, and builds the objects that it names."""

import math
import signal

import pytest

import ksse as library
from ksse.cli.compose import build, compose
from ksse.cli.config_checks import refuse_unknown_keys
from ksse.cli.inputs import build_backbone, build_source
from ksse.cli.wiring import build_methods
from ksse.data import Backbone
from ksse.data.network import create_network, save_backbone
from ksse.runs.directory import RunDirectory, new_record
from ksse.runs.run import Run
from ksse.runs.sweep import open_runs
from tests.runs.harness import ROOT

CONFIGS = ROOT / "configs"
OPTIONS = sorted(
    f"{path.parent.name}={path.stem}"
    for path in CONFIGS.glob("*/*.yaml")
    if path.parent.name != "experiment"
)
PRIMARIES = sorted(path.stem for path in CONFIGS.glob("*.yaml") if path.stem != "base")
OBSERVED = {
    "affinity": lambda ksse: type(ksse.affinity).__name__,
    "backbone": lambda backbone: backbone.name.removeprefix("torch.nn.").partition(".")[0],
    "data": lambda source: type(source).__name__,
    "graph": lambda ksse: getattr(ksse.graph, "size", "a family"),
    "logger": lambda logger: type(logger).__name__,
    "protocol": lambda ksse: (ksse.protocol, type(ksse.recipe).__name__),
    "solver": lambda ksse: type(ksse.solver).__name__,
    "surgery": lambda ksse: callable(ksse.graph_transform),
}
EXPECTED = {
    "affinity": {
        "auto": "NoneType",
        "formula": "Affinity",
        "gaussian": "GaussianAffinity",
        "paper": "PaperAffinity",
    },
    "backbone": {
        "efficientnet_b4": "efficientnet_b4",
        "module": "Flatten",
        "pretrained": "test_resnet",
        "resnet18": "resnet18",
        "resnet50": "resnet50",
    },
    "data": {
        "cifar10": "CIFAR10",
        "cifar100": "CIFAR100",
        "csv": "Table",
        "dataset": "TorchDataset",
        "digits": "Digits",
        "fashion_mnist": "FashionMNIST",
        "features": "FeatureFile",
        "folder": "Folder",
        "imagenet": "ImageNet",
        "tiny_imagenet": "ImageNet",
        "unlabelled": "UnlabelledFolder",
    },
    "graph": {"file": 80, "qc": "a family"},
    "logger": {"local": "Logger", "wandb": "WandbLogger"},
    "protocol": {"default": ("default", "NoneType"), "paper": ("paper", "LightningRecipe")},
    "solver": {"exact": "NoneType", "fft": "FFTSolver"},
    "surgery": {"star_domain": True},
}
GRIDS = {
    "imagenet_paper": [4, 3, 3],
    "cifar100_grid": [2, 2, 2, 3],
    "few_labels": [5, 3],
    "tiny_imagenet_paper": [4, 3, 3],
}


def required(option, folder):
    """Values for the keys that an option leaves to the user."""
    group = option.partition("=")[0]
    if option == "graph=file":
        library.write_qc(library.qc_graph(80, 5), folder / "graph.txt")
        return [f"graph.path={folder}/graph.txt"]
    if option == "backbone=pretrained":
        backbone = Backbone("test_resnet", pretrained=False, size=32)
        save_backbone(folder / "backbone.pt", create_network(backbone), backbone)
        return [f"backbone.weights_path={folder}/backbone.pt"]
    if option == "backbone=module":
        return ["backbone.module._target_=torch.nn.Flatten"]
    if option == "data=dataset":
        return ["data.train._target_=torchvision.datasets.FakeData"]
    if option == "affinity=formula":
        return ["affinity.formula=exp(-d) - 1"]
    return [f"++data.path={folder}"] if group == "data" and option != "data=digits" else []


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_reaches_what_it_configures(option, tmp_path):
    group, _, choice = option.partition("=")
    config = compose("run", [option, *required(option, tmp_path)])
    refuse_unknown_keys("run", config)
    run = Run(RunDirectory.create(tmp_path / "run", new_record("run", config, [])))
    methods = build_methods(config, run)
    assert list(methods) == ["ksse", "ksse_inductive", "self_consistent", "linear_probe", "knn"]
    builders = {"data": build_source, "backbone": build_backbone, "logger": build}
    built = builders[group](config[group]) if group in builders else methods["ksse"].estimator
    assert OBSERVED[group](built) == EXPECTED[group][choice]


@pytest.mark.parametrize("name", PRIMARIES)
def test_every_primary_config_builds(name, tmp_path):
    command = name.partition("_")[0]
    folder = [f"++data.path={tmp_path}"] if command != name else []
    config = compose(command, ["--config-name", name, *folder])
    refuse_unknown_keys(command, config)
    built = build(config | {"affinity": None})  # its null _target_ is the protocol's to fill
    assert type(built["data"]).__name__ == EXPECTED["data"][name.partition("_")[2] or "digits"]
    assert "'_target_'" not in repr(built)


@pytest.mark.parametrize("name", [path.stem for path in sorted(CONFIGS.glob("experiment/*"))])
def test_every_experiment_plans_its_grid(ksse, tmp_path, name):
    plan_only = {"fault": ("0/run.json", signal.SIGKILL)}
    ksse(f"experiment={name}", "++data.path=images", "hydra.sweep.dir=sweep", **plan_only)
    sweep = open_runs(tmp_path / "sweep")
    assert [len(values) for values in sweep.axes.values()] == GRIDS[name]
    assert [job.state for job in sweep.jobs] == ["pending"] * math.prod(GRIDS[name])
    assert (sweep.jobs[0].config["protocol"]["name"] == "paper") == name.endswith("_paper")


def test_the_configs_defaults_are_the_python_defaults():
    for name in ("ksse", "self_consistent"):
        configured = build(compose("run", [])["methods"][name])
        assert configured.get_params() == type(configured)().get_params()


def test_a_users_own_config_folder_is_searched_and_checked(ksse, tiny, tmp_path):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    for name, key in (("wide", "graph: {column_weight: 7}"), ("slip", "sed: 3")):
        (tmp_path / f"mine/experiment/{name}.yaml").write_text(f"# @package _global_\n{key}\n")
    shown = ksse("--config-dir", "mine", "experiment=wide", "--cfg", "job").succeeded()
    assert "column_weight: 7" in shown.out
    ksse("--config-dir", "mine", "experiment=slip", *tiny).refused("did you mean seed?")
