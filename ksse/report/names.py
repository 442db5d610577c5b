"""What a report calls keys, values and methods: as typed on the terminal, in words elsewhere."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath

_METHODS = {
    "ksse": "KSSE",
    "ksse_inductive": "KSSE (inductive)",
    "self_consistent": "Self-consistent head",
    "knn": "k-NN",
    "backbone_classifier": "Backbone's classifier",
}
_KEYS = {
    "data": "data set",
    "data.path": "data",
    "data._target_": "data source",
    "data.train_per_class": "training images per class",
    "data.test_per_class": "test images per class",
    "backbone.name": "backbone model",
    "backbone.size": "image size",
    "graph.column_weight": "column weight",
    "graph.thawed_per_class": "thawed per class",
    "protocol.penalty": "penalty",
    "solver.tol": "tolerance",
}
_VALUES = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "fashion_mnist": "Fashion-MNIST",
    "FashionMNIST": "Fashion-MNIST",
    "CIFAR10": "CIFAR-10",
    "CIFAR100": "CIFAR-100",
    "imagenet": "ImageNet",
    "tiny_imagenet": "Tiny-ImageNet",
    "efficientnet_b4": "EfficientNet-B4",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
}
_NULLS = {"labels_per_class": "all", "surgery": "none"}
_SELF_EXPLANATORY = ("data", "data.path", "data._target_", "backbone", "backbone.name", "directory")
_STAGES = {"val": "validation"}


class Names:
    """As typed, so that they can be typed again."""

    def key(self, key: str) -> str:
        return key

    def value(self, key: str, value: str) -> str:
        return value

    def method(self, method: str) -> str:
        return method

    def choices(self, choices: Mapping[str, str]) -> str:
        return " ".join(f"{key}={value}" for key, value in choices.items())


class ReadableNames(Names):
    def __init__(self, axes: Mapping[str, Iterable[str]]) -> None:
        self._short = {key: _shortened_paths(list(values)) for key, values in axes.items()}

    def key(self, key: str) -> str:
        section, _, rest = key.partition(".")
        if section == "methods" and rest:
            method, _, rest = rest.partition(".")
            return f"{self.method(method)} {_words(rest)}".strip()
        return _KEYS.get(key) or _words(key)

    def value(self, key: str, value: str) -> str:
        if value == "null":
            return _NULLS.get(key, "default")
        if key.endswith("_target_"):
            value = value.removeprefix("ksse.").removeprefix("data.")
        return _VALUES.get(value) or self._short.get(key, {}).get(value, value)

    def method(self, method: str) -> str:
        return _METHODS.get(method) or method[:1].upper() + method[1:].replace("_", " ")

    def stage(self, stage: str) -> str:
        method, _, step = stage.partition(".")
        return ", ".join(filter(None, [self.method(method), _STAGES.get(step) or _words(step)]))

    def choices(self, choices: Mapping[str, str]) -> str:
        return ", ".join(filter(None, (self._phrase(*choice) for choice in choices.items())))

    def _phrase(self, key: str, value: str) -> str:
        if key == "labels_per_class":
            counted = f"{value} label{'s' * (value != '1')} per class"
            return "all labels" if value == "null" else counted
        if key in _SELF_EXPLANATORY:
            return "" if value == "null" else self.value(key, value)
        return f"{self.key(key)} {self.value(key, value)}"


def printable(text: str) -> str:
    """File names can hold control characters and undecodable bytes, which no document can."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _words(key: str) -> str:
    return " ".join(key.replace("._target_", "").replace(".", " ").replace("_", " ").split())


def _shortened_paths(values: list[str]) -> dict[str, str]:
    """The fewest trailing parts of each path that still tell the values apart."""
    parts = {value: PurePath(value).parts for value in values if "/" in value and value[0] != "{"}
    for length in range(1, max(map(len, parts.values()), default=0)):
        short = {value: "/".join(parts[value][-length:]) for value in parts}
        if len({short.get(value, value) for value in values}) == len(values):
            return short
    return {}
