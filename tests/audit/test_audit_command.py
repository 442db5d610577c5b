import json

import pytest

from ksse import AuditGrid
from ksse.audit.measurements import Trial
from ksse.cli.commands.audit import _parameters
from tests.audit.audits import SMALL_AUDIT, main, read_audit, read_stages, save_features


def test_the_table_shows_each_finding_and_marks_each_leak(audit_of_classes):
    rows, table = read_audit(audit_of_classes)["findings"], audit_of_classes / "audit.md"
    lines = [line for line in table.read_text().splitlines() if line.startswith("|")]
    lines = [line for line in lines if not line.startswith(("| claim ", "| leak ", "| -"))]
    assert len({row["key"] for row in rows}) == len(lines)
    for row, line in zip(rows, lines, strict=True):
        claim, measured, verdict = (cell.strip() for cell in line.split("|")[1:-1])
        assert claim == "LEAK: " * row["leak"] + row["claim"]
        assert (measured, verdict) == (row["measured"], row["verdict"])


def test_what_theory_fixes_comes_out_so(audit_of_classes):
    rows = {row["key"]: row for row in read_audit(audit_of_classes)["findings"]}
    assert min(rows["dobrushin"]["interval"][0], rows["dobrushin_clipped"]["interval"][0]) >= 1
    assert rows["tanner_girth"]["value"] >= 6 and rows["interaction_girth"]["value"] <= 4
    assert rows["fft_at_exact_beta"]["value"] > 0.1
    assert rows["tanner_girth_here"]["verdict"] == "not measured"
    assert float(rows["fft"]["measured"].split()[-1]) <= 1e-6


def test_choosing_on_test_is_compared_with_choosing_on_validation(audit_of_classes):
    gains = []
    for seed in (0, 1):
        stages, audit = read_stages(audit_of_classes, seed), read_audit(audit_of_classes)
        cells = [stages[cell.name] for cell in AuditGrid(**audit["grid"]).cells]
        honest = max(cells, key=lambda cell: cell["validation"])
        gains.append(max(int(cell["hits"].sum()) for cell in cells) - int(honest["hits"].sum()))
    found = next(row for row in audit["findings"] if row["key"] == "leak_grid_on_test")
    assert sum(gains) > 0 and found["value"] == pytest.approx(100 * sum(gains) / 400)


def test_an_interrupted_audit_resumes_to_the_same_table(
    audit_of_classes, tmp_path, monkeypatch, capsys
):
    def interrupt(trial):
        raise KeyboardInterrupt

    overrides = [*save_features(tmp_path / "features.npz", 0.6), *SMALL_AUDIT]
    with monkeypatch.context() as patched:
        patched.setattr(Trial, "_surgery", interrupt)
        assert main(["audit", *overrides, f"hydra.run.dir={tmp_path / 'run'}"]) == 130
    finished = tmp_path / "run/stages/seed-0.default.pt"
    written = finished.stat().st_mtime_ns
    assert main(["resume", str(tmp_path / "run")]) == 0
    assert finished.stat().st_mtime_ns == written
    assert json.dumps(read_audit(tmp_path / "run")) == json.dumps(read_audit(audit_of_classes))
    assert (audit_of_classes / "audit.md").read_text() in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "cause"),
    [("seeds=1", "seeds"), ("fft.k_mode=0", "k_mode"), ("backend=fast", "backend")],
)
def test_a_bad_setting_is_named_before_any_data_is_read(override, cause, tmp_path, capsys):
    missing = ["data=features", f"data.path={tmp_path / 'missing.npz'}"]
    assert main(["audit", *missing, override, f"hydra.run.dir={tmp_path / 'run'}"]) == 1
    assert f"{cause} must" in capsys.readouterr().err


def test_the_backbone_is_counted_only_for_features_of_its_width():
    backbone = {"_target_": "ksse.data.Backbone", "name": "resnet18"}
    assert _parameters(backbone, 512) == 11_689_512 - 513_000  # published, less its classifier
    assert _parameters(backbone, 1792) is None


def test_an_audit_with_no_validation_split_and_sampled_channels(tmp_path, monkeypatch):
    monkeypatch.setattr("ksse.audit.leaks._MOST_VALUES", 5 * 400)
    data = save_features(tmp_path / "features.npz", separation=1, channels=8)
    run = tmp_path / "run"
    assert main(["audit", *data, *SMALL_AUDIT, "labels_per_class=50", f"hydra.run.dir={run}"]) == 0
    audit = read_audit(run)
    assert audit["sizes"]["val"] == 0 and "5 random channels of 8" in audit["notes"][-1]
    assert "leak_grid_on_test" not in {row["key"] for row in audit["findings"]}
