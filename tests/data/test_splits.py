import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ksse.data import FeatureFile
from ksse.data.splits import hold_out, keep_labels
from ksse.digests import DIGEST
from ksse.errors import InputError
from tests.data.pictures import noted, rows_of

SAMPLES = st.lists(st.tuples(st.integers(0, 25), st.integers(0, 3)), min_size=1, max_size=60)
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def columns(samples):
    contents, labels = np.array(samples).T
    return contents.astype(DIGEST), labels


@quick
@given(SAMPLES, st.floats(0.01, 0.99), st.integers(0, 9))
def test_holding_out_parts_no_copies_empties_no_class_and_ignores_order(samples, fraction, seed):
    contents, labels = columns(samples)
    held = hold_out(contents, labels, fraction, seed, "val")
    assert not set(contents[held]) & set(contents[~held])
    assert set(labels[~held]) == set(labels)
    order = np.random.default_rng(seed).permutation(len(labels))
    assert np.array_equal(
        hold_out(contents[order], labels[order], fraction, seed, "val"), held[order]
    )


@quick
@given(SAMPLES, st.integers(1, 5), st.integers(0, 9))
def test_kept_labels_are_distinct_and_nested(samples, count, seed):
    contents, labels = columns(samples)
    kept = keep_labels(contents, labels, count, seed)
    for label in set(labels):
        available = len(set(contents[labels == label]))
        assert (kept & (labels == label)).sum() == min(count, available)
    assert keep_labels(contents, labels, count + 1, seed)[kept].all()


def test_every_sample_is_equally_likely_to_be_held_out():
    contents, labels = np.arange(20).astype(DIGEST), np.arange(20) % 2
    share = np.mean([hold_out(contents, labels, 0.2, seed, "val") for seed in range(1000)], axis=0)
    assert np.abs(share - 0.2).max() < 4 * np.sqrt(0.2 * 0.8 / 1000)


@pytest.fixture
def source(tmp_path):
    draw = np.random.default_rng(0).normal
    np.savez(
        tmp_path / "set.npz",
        train_features=draw(size=(160, 3)),
        train_labels=np.repeat([0, 1, 2], [100, 50, 10]),
        test_features=draw(size=(3, 3)),
        test_labels=np.arange(3),
    )
    return FeatureFile(tmp_path / "set.npz")


def test_validation_is_stratified_seeded_and_limited(source, load):
    sets = load(source)
    assert torch.bincount(sets.val.labels).tolist() == [20, 10, 2]
    assert torch.bincount(load(source, validation_limit=16).val.labels).tolist() == [10, 5, 1]
    assert load(source).fingerprint == sets.fingerprint
    other = load(source, seed=1)
    assert other.fingerprint != sets.fingerprint
    assert other.source_fingerprint == sets.source_fingerprint


def test_a_saved_split_is_taken_again(source, load):
    first = load(source, seed=3)
    assert (
        load(source, validation_indices=first.validation_indices).fingerprint == first.fingerprint
    )
    with pytest.raises(InputError, match="data has changed"):
        load(source, validation_indices=[0, 160])


def test_labels_per_class_leaves_the_other_training_rows_unlabelled(source, load):
    full, few = load(source), load(source, labels_per_class=9)
    assert torch.bincount(few.train.labels).tolist() == [9, 9, 9]
    assert rows_of(few, "test") == rows_of(full, "test")
    # The class of 10 gives up one validation row, so that it can fill its budget.
    assert set(rows_of(few, "val")) < set(rows_of(full, "val")) and len(few.val) == 31
    every = torch.cat([few.train.features, few.val.features, few.unlabelled]).tolist()
    assert sorted(every) == sorted(torch.cat([full.train.features, full.val.features]).tolist())
    assert noted(few, "9 label(s) per class, and", "31 validation samples are only scored")


@pytest.mark.parametrize(
    "setting",
    [{"labels_per_class": 0}, {"validation_fraction": 1}, {"validation_limit": 0}, {"seed": -1}],
)
def test_bad_settings_are_refused(source, load, setting):
    with pytest.raises(InputError, match="must be"):
        load(source, **setting)


def test_validation_cut_from_imagenet_carries_a_warning(tmp_path, load):
    features = np.random.default_rng(0).normal(size=(20, 3))
    np.savez(tmp_path / "a.npz", features=features, labels=["n01440764", "n01443537"] * 10)
    assert noted(load(FeatureFile(tmp_path / "a.npz")), "validation scores are too high")
