import numpy as np
import pytest
import torch

from ksse.digests import row_hashes
from ksse.estimators.embedding.placement import Shape, place_rows
from ksse.estimators.sampling import held_out_rows, merge_hashes, stratified_subset


def skewed_labels(seed):
    rng = np.random.default_rng(seed)
    return rng.permutation(np.repeat(np.arange(6), [1, 2, *rng.integers(3, 80, 4)]))


def test_hash_follows_values_and_seed_but_not_size():
    rows = torch.arange(1000.0)[:, None]
    order = np.argsort(row_hashes(rows, 0))
    assert abs(np.corrcoef(order, np.arange(1000))[0, 1]) < 0.1
    assert abs(np.corrcoef(order, np.argsort(row_hashes(rows, 1)))[0, 1]) < 0.1


def test_merge_finds_equal_rows_whatever_the_sign_of_zero():
    rows = torch.tensor([[0.0, 1], [2, 3], [-0.0, 1], [1, 0], [2, 3]])
    distinct, place = merge_hashes(row_hashes(rows, 0))
    assert len(distinct) == 3 and torch.equal(rows[distinct][place], rows)


@pytest.mark.parametrize("seed", range(10))
def test_subsets_keep_every_class_in_proportion(seed):
    labels = skewed_labels(seed)
    counts, size = np.bincount(labels), 6 + seed * 3
    chosen = np.bincount(labels[stratified_subset(labels, size)], minlength=6)
    assert chosen.sum() == size and chosen.min() >= 1
    assert np.abs(chosen - counts * size / len(labels)).max() <= 3
    held = np.bincount(labels[held_out_rows(labels)], minlength=6)
    assert held[:2].tolist() == [0, 1] and np.abs(held - counts / 5).max() < 1


@pytest.mark.parametrize("shape", [Shape(20, 5), Shape(400, 100)])
def test_rows_are_repeated_only_when_they_run_out(shape):
    labels = skewed_labels(0)
    placement = place_rows(labels, shape, 0)
    assert len(set(placement.thawed)) == shape.thawed
    assert len(set(placement.rows)) == min(shape.size, len(labels))
    assert len(placement.frozen_rows) == min(shape.frozen, len(labels))
