import grimp
import numpy as np
import torch

from ksse import KSSEClassifier
from ksse.audit.leaks import hits_in_balanced_blocks
from ksse.features.sets import Split
from tests.audit.audits import read_audit, read_stages


def test_only_the_audit_can_reach_leaky_placement():
    imports = grimp.build_graph("ksse", cache_dir=None)
    importers = imports.find_downstream_modules("ksse.audit.leaks")
    assert {name for name in importers if not name.startswith("ksse.audit.")} == {
        "ksse.cli.commands.audit"
    }


def test_on_noise_only_the_marked_rows_beat_chance(audit_of_noise):
    for seed in (0, 1):
        stages = read_stages(audit_of_noise, seed)
        assert stages["sorted_short"]["hits"].double().mean() > 0.6
        honest = [
            values
            for name, stage in stages.items()
            for key, values in stage.items()
            if isinstance(values, torch.Tensor) and "sorted" not in name and key != "balanced"
        ]
        assert len(honest) > 10
        assert max(hits.double().mean() for hits in honest) < 0.37
    rows = {row["key"]: row for row in read_audit(audit_of_noise)["findings"]}
    assert rows["leak_sorted_short"]["value"] > 35 and rows["leak_sorted_short"]["leak"]


def test_balanced_blocks_hold_each_class_equally_and_every_query_once(monkeypatch):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(3), 12)
    features = np.column_stack([labels, np.arange(36), rng.standard_normal(36)])
    classifier = KSSEClassifier(thawed_per_class=4).fit(features, labels)
    blocks = []

    def predict(block):
        blocks.append(block.numpy())
        return np.zeros(len(block), int)

    monkeypatch.setattr(classifier, "predict", predict)
    test = Split(torch.from_numpy(features), torch.from_numpy(labels))
    np.testing.assert_array_equal(hits_in_balanced_blocks(classifier, test, seed=0), labels == 0)
    assert [np.bincount(block[:, 0].astype(int)).tolist() for block in blocks] == [[4, 4, 4]] * 3
    assert sorted(np.concatenate(blocks)[:, 1]) == list(range(36))
