"""Classifiers on frozen features, with scikit-learn's interface."""
