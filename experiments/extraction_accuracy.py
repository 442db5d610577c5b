"""Does reduced precision cost accuracy? One linear probe on features of each precision."""

import argparse

import numpy as np
import torch

from ksse.data import Backbone, Folder
from ksse.estimators.baselines import LinearProbe
from ksse.features.load import load_features


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="class folders of images")
    parser.add_argument("--backbone", default=Backbone.name)
    parser.add_argument("--reduced", default="bfloat16")
    arguments = parser.parse_args()
    features, right = [], []
    for precision in (arguments.reduced, "float32"):
        backbone = Backbone(arguments.backbone, precision=precision)
        sets = load_features(Folder(arguments.path), backbone)
        train, val, test = sets.train, sets.val, sets.test
        probe = LinearProbe(random_state=0)
        probe.fit(train.features, train.labels, X_val=val.features, y_val=val.labels)
        features.append(test.features)
        right.append(100.0 * (probe.predict(test.features) == test.labels.numpy()))
        print(f"{precision}: top-1 {right[-1].mean():.2f} on {len(test)} test images")
    difference, cosines = right[0] - right[1], torch.cosine_similarity(*features)
    margin = 1.96 * difference.std(ddof=1) / np.sqrt(len(difference))
    print(f"paired difference {difference.mean():+.2f} +- {margin:.2f} (95%)")
    print(f"cosine between precisions: median {cosines.median():.5f}, least {cosines.min():.5f}")


if __name__ == "__main__":
    main()
