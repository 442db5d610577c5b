"""A Kohn-Sham loop on a graph that follows the data: our extension, not the paper's method."""

from ksse.estimators.self_consistent.classifier import SelfConsistentClassifier

__all__ = ["SelfConsistentClassifier"]
