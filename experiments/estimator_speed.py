"""Each estimator's `fit` and `predict_proba`, with default settings, as a Markdown table."""

import argparse
from functools import partial

from sklearn.base import clone

from experiments.synthetic_classes import synthetic_classes
from experiments.workloads import hardware, timed
from ksse import KSSEClassifier, LinearProbe, WeightedKNN, restore_estimator

ESTIMATORS = {
    "KSSE": KSSEClassifier(),
    "inductive KSSE": KSSEClassifier("inductive"),
    "probe": LinearProbe(),
    "k-NN": WeightedKNN(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=int, default=5000)
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--channels", type=int, default=1792)
    parser.add_argument("--queries", type=int, default=5000)
    arguments = parser.parse_args()
    shape = arguments.classes, arguments.channels
    train = synthetic_classes(arguments.train, *shape, seed=0)
    queries, truth = synthetic_classes(arguments.queries, *shape, seed=1)
    warm_up = synthetic_classes(100, 2, 16, seed=0)  # loads the compiled kernels

    print(hardware())
    print("| estimator | fit | queries a second | one query | state and restore | top-1 |")
    print("|---" * 6 + "|")
    for name, estimator in ESTIMATORS.items():
        clone(estimator).fit(*warm_up).predict(warm_up[0])
        fit, model = timed(partial(clone(estimator).fit, *train))
        many, probabilities = timed(partial(model.predict_proba, queries))
        one, _ = timed(partial(model.predict_proba, queries[:1]))
        restore, _ = timed(lambda fitted=model: restore_estimator(fitted.state()))
        print(
            f"| {name} | {fit:.2f} s | {len(queries) / many:,.0f} | {1000 * one:,.1f} ms "
            f"| {1000 * restore:.1f} ms | {100 * (probabilities.argmax(1) == truth).mean():.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
