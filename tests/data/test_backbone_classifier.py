import pandas as pd
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo

from tests.data.pictures import split_folders
from tests.data.test_backbones import as_if_trained
from tests.runs.harness import read_json

OTHERS = [f"methods.{name}=null" for name in ("ksse", "ksse_inductive", "self_consistent", "knn")]


def test_a_run_on_synsets_scores_the_backbones_own_logits(ksse, tmp_path):
    network, numbers = as_if_trained("test_efficientnet"), [1, 151, 951]
    synsets = [ImageNetInfo().label_names()[number] for number in numbers]
    root = split_folders(tmp_path / "images", synsets, train=2, test=4)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))

    def logits(paths):
        return network(torch.stack([transform(Image.open(root / path)) for path in paths]))

    with torch.no_grad():  # Centred, or an untrained classifier would always give one class.
        network.get_classifier().bias -= logits(sorted(root.glob("test/*/*"))).mean(0)
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    settings = [
        *("data=folder", f"data.path={root}", "backbone.name=test_efficientnet", *OTHERS),
        *("backbone.weights_path=weights.pt", "backbone.precision=float32"),
    ]

    ksse(*settings, "hydra.run.dir=run").succeeded()
    table = pd.read_csv(tmp_path / "run/predictions.csv").query("split == 'test'")
    expected = [synsets[best] for best in logits(table["path"])[:, numbers].argmax(1)]
    assert table["backbone_classifier_class"].tolist() == expected and len(set(expected)) > 1

    ksse(*settings, "methods.backbone_classifier=null", "hydra.run.dir=without").succeeded()
    assert list(read_json(tmp_path / "without/results.json")["methods"]) == ["linear_probe"]
