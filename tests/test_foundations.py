import dataclasses
import pickle

import numpy as np
import pytest
import torch

import ksse
from ksse import Affinity, GaussianAffinity, InputError, PaperAffinity
from ksse.storage import Format, atomic_path
from tests import truth


def test_every_public_name_loads():
    assert all(getattr(ksse, name).__name__ == name for name in ksse.__all__)


def test_couplings_follow_the_papers_formula():
    x = np.random.default_rng(0).standard_normal(40)
    edges = ksse.qc_graph(40, 5).edges()
    expected = truth.couplings(x, edges.numpy(), lambda d: 1 / (1 + d), clip=2)
    found = PaperAffinity(clip=2).edge_couplings(np.stack([x, 0 * x], axis=1), edges)
    np.testing.assert_allclose(found, np.stack([expected, 0 * expected], axis=1), atol=1e-12)


def test_an_affinity_is_stored_as_plain_values():
    stored = dataclasses.asdict(GaussianAffinity(width=2))
    assert Affinity(**stored).similarity(torch.tensor(-2.0)) == pytest.approx(np.exp(-0.5) - 1)


@pytest.mark.parametrize(
    "formula", ["print(d)", "d.real", "x + 1", "d +", "1 / d", "2", "exp(d, d)"]
)
def test_a_formula_outside_the_language_is_refused(formula):
    with pytest.raises(InputError, match="formula"):
        Affinity(formula)


@pytest.mark.parametrize("name", ["file.json", "file.pt"])
def test_a_file_opens_only_as_its_own_format_and_version(tmp_path, name):
    path = tmp_path / name
    Format("thing", 2).save(path, {"size": 3})
    assert Format("thing", 2).load(path) == {"size": 3}
    for other, message in ((Format("thing", 1), "version 2"), (Format("other", 2), "not a")):
        with pytest.raises(InputError, match=message):
            other.load(path)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(InputError, match="not a readable"):
        Format("thing", 2).load(path)


def test_pickled_code_is_not_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    (tmp_path / "file.pt").write_bytes(pickle.dumps(Maker(), protocol=2))
    with pytest.raises(InputError):
        Format("thing", 1).load(tmp_path / "file.pt")
    assert not (tmp_path / "made").exists()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_path(path) as scratch:
        scratch.write_text("ne")
        raise OSError("full")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]
