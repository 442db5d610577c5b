"""The backbone's own classifier, as a baseline on the data's classes."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ksse import digests
from ksse.data.backbone import Backbone
from ksse.data.cache import resolve_cache_dir, writing_to
from ksse.data.sources.spellings import plain
from ksse.errors import InputError
from ksse.storage import Format

CLASSIFIER = Format("ksse-backbone-classifier", 1)

# As ImageNet has it, or with a name after it, as Stanford Dogs has it.
_SYNSET = re.compile(r"(n\d{8})(?!\d)")


def backbone_classifier(
    backbone: dict[str, Any] | None, class_names: list[str], cache_dir: str | Path | None = None
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Weight (classes, D) and bias: `features @ weight.T + bias` are the backbone's own logits.

    `backbone` is a resolved description, such as `FeatureSets.backbone`. The result is None unless
    each class is exactly one of the classifier's, by its synset or by one of its names, and the
    classifier is one linear layer on the features. It is cached, so later jobs need not load timm.
    """
    if backbone is None or backbone.get("module") is not None:
        return None
    untrained = not backbone["pretrained"] and backbone["weights_path"] is None
    if untrained or not all(re.search("[a-zA-Z]", name) for name in class_names):
        return None
    cache = resolve_cache_dir(cache_dir)
    key = digests.fingerprint(
        *(backbone[k] for k in ("name", "weights_digest")), _file(backbone), class_names
    )
    record = cache / "backbones" / f"{key}.pt"
    with suppress(InputError):
        return CLASSIFIER.load(record)["layer"]
    layer = _restricted(Backbone(**backbone), class_names)
    with writing_to(cache):
        CLASSIFIER.save(record, {"layer": layer})
    return layer


def _file(backbone: dict[str, Any]) -> str | None:
    """The weights' digest leaves out the classifier, in which two files may differ."""
    return backbone["weights_path"] and digests.file_fingerprint(Path(backbone["weights_path"]))


def _restricted(
    backbone: Backbone, class_names: list[str]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    from ksse.data.network import create_network, published_config

    if (rows := _class_numbers(published_config(backbone), class_names)) is None:
        return None
    try:
        whole: Any = create_network(backbone, classifier=True).eval()
    except InputError:
        if backbone.weights_path is None:
            raise
        return None  # The file has no classifier, or one of other classes.
    layer = whole.get_classifier()
    if not isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
        return None
    weight = layer.weight.detach().flatten(1)
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()
    # Some heads have further layers, which are dropped with the classifier.
    generator = torch.Generator().manual_seed(0)
    image = torch.randn(1, 3, backbone.side, backbone.side, generator=generator)
    with torch.no_grad():
        logits, features = whole(image), create_network(backbone).eval()(image)
    if features.shape[1] != weight.shape[1] or not torch.allclose(
        features @ weight.T + bias, logits, atol=1e-3, rtol=1e-3
    ):
        return None
    return weight[rows], bias[rows]


def _class_numbers(published: dict[str, Any], class_names: list[str]) -> list[int] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    known: dict[str, set[int]] = defaultdict(set)
    if labels := published.get("label_names"):
        spellings = [[label] for label in labels]
    elif subset := infer_imagenet_subset(published):
        info = ImageNetInfo(subset)
        described = {
            synset: info.label_name_to_description(synset) for synset in info.label_names()
        }
        spellings = [[synset, names, *names.split(",")] for synset, names in described.items()]
    else:
        return None
    for number, names in enumerate(spellings):
        for name in names:
            known[plain(name)].add(number)
    found = [
        known[synset[1] if (synset := _SYNSET.match(name)) else plain(name)] for name in class_names
    ]
    numbers = [min(candidates) for candidates in found if len(candidates) == 1]
    return numbers if len(set(numbers)) == len(class_names) else None
