"""`ksse pretrain`: learn a backbone without labels, then measure what it has learned."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ksse.cli.compose import build, build_compute
from ksse.errors import InputError

if TYPE_CHECKING:
    from ksse.data import Backbone
    from ksse.runs.run import Run

# Named here and not in the config, so that a saved config outlives a move of these classes.
_SECTIONS = {
    "projector": "ksse.modules.pretraining.encoder.Projector",
    "augmentation": "ksse.data.views.augmentation.Augmentation",
    "training": "ksse.modules.pretraining.module.Training",
    "monitor": "ksse.pretrain.training.MonitorSettings",
    "probe": "ksse.pretrain.measurement.ProbeSettings",
}
_SMALL_STEM_SIZE = 64


def execute(config: dict[str, Any], run: "Run") -> None:
    # Imported here, so that --help does not wait for Lightning and timm.
    from ksse.arrays import whole_number
    from ksse.cli.inputs import build_source
    from ksse.data.network import save_backbone
    from ksse.modules.pretraining.encoder import Encoder
    from ksse.pretrain.corpus import read_corpus
    from ksse.pretrain.measurement import estimates_table, measure
    from ksse.pretrain.training import train
    from ksse.runs.tables import results_table

    seed = whole_number(config["seed"], "seed", minimum=0)
    built = {name: build({"_target_": kind, **config[name]}) for name, kind in _SECTIONS.items()}
    source, backbone = build_source(config["data"]), _starting_backbone(config["backbone"])
    compute, saved = build_compute(config, "compute"), config["checkpoint_path"]
    if compute.processes() > 1 and run.in_sweep:
        raise InputError("a sweep runs each job on one device; set compute.devices=1")
    encoder = Encoder.load(saved) if saved else None
    scale: dict[str, Any] = {"bit_depth": backbone.bit_depth, "black_level": backbone.black_level}
    corpus = read_corpus(source, run, config["cache_dir"], seed, **config["validation"], **scale)
    cost = None
    if encoder is None:
        backbone = _fitted(backbone, corpus.small_side, seed)
        encoder = Encoder(backbone, built["projector"], built["augmentation"])
        cost = train(run, encoder, corpus, built["training"], built["monitor"], compute, seed)
    if not run.is_writer:
        return
    save_backbone(run.path / "backbone.pt", encoder.network, encoder.backbone)
    encoder.to(compute.target)
    with run.timed("measurement"):
        results = measure(encoder, corpus, built["probe"], seed)
    figures = results["estimates"].items()
    run.log({f"estimates/{name}": value for name, value in figures if isinstance(value, float)})
    run.write_results(results | {"training": cost})
    if not run.in_sweep:
        print(estimates_table(results))
        print(results_table(results) if results["methods"] else "\n".join(corpus.notes))
        print(f"Use it with: ksse backbone=pretrained backbone.weights_path={run.path}/backbone.pt")


def _starting_backbone(node: dict[str, Any]) -> "Backbone":
    """With `backbone=pretrained` the file holds the architecture, and only the size can change."""
    if node["_target_"] != "ksse.data.saved_backbone":
        return build(node)
    keys = ("_target_", "weights_path", "precision", "bit_depth", "black_level")
    saved = build({key: node.get(key) for key in keys})
    return replace(saved, size=node["size"] or saved.size)


def _fitted(backbone: "Backbone", small_side: int | None, seed: int) -> "Backbone":
    """Settle what the config leaves to the data."""
    published = backbone.pretrained and backbone.weights_path is None
    size = backbone.size or (None if published else small_side)
    small_stem = backbone.small_stem
    if small_stem == "auto":
        is_small = size is not None and size <= _SMALL_STEM_SIZE
        small_stem = is_small and not published and "resnet" in backbone.name
    return replace(backbone, size=size, small_stem=small_stem, seed=seed)
