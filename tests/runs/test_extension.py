"""A sweep grows when another grid is run into its directory."""

import shutil

from ksse.runs.sweep import open_runs

HERE = "hydra.sweep.dir=sweep"


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*") if path.is_file()}


def test_a_wider_grid_runs_only_its_new_cells(ksse, quick, tmp_path):
    where = "+notes.where=${hydra:runtime.output_dir}"
    ksse("-m", *quick, "graph.column_weight=6,8", where, HERE).succeeded()
    before = snapshot(tmp_path / "sweep/0") | snapshot(tmp_path / "sweep/1")
    wider = [
        "seed=1,0",
        "graph.column_weight=8,7,6",
        "validation.limit=10000",
        "extraction.workers=0",
    ]
    assert "Launching 4 of 6" in ksse("-m", *quick, *wider, where, HERE).succeeded().err
    assert snapshot(tmp_path / "sweep/0") | snapshot(tmp_path / "sweep/1") == before

    sweep = open_runs(tmp_path / "sweep")
    assert sweep.axes == {"graph.column_weight": ["6", "8", "7"], "seed": ["0", "1"]}
    for job, choices in zip(sweep.jobs, sweep.choices, strict=True):
        assert job.config["notes"]["where"] == str(job.path)
        assert choices["seed"] == str(job.config["seed"])
        assert choices["graph.column_weight"] == str(job.config["graph"]["column_weight"])
    assert "Launching" not in ksse("-m", *quick, *wider, where, HERE).succeeded().err


def test_other_fixed_settings_become_axes_and_reuse_no_job(ksse, quick, make_features, tmp_path):
    ksse("-m", *quick, "seed=0,1", HERE).succeeded()
    ksse("-m", *quick, "seed=1,2", "affinity.width=2", HERE).succeeded()
    make_features(tmp_path / "second.npz", seed=1)
    ksse("-m", *quick, "data.path=second.npz", "affinity=gaussian", HERE).succeeded()
    sweep = open_runs(tmp_path / "sweep")
    first = quick[1].removeprefix("data.path=")
    assert list(sweep.axes) == ["seed", "affinity.width", "affinity", "data.path"]
    assert [list(choices.values()) for choices in sweep.choices] == [
        ["0", "null", "auto", first],
        ["1", "null", "auto", first],
        ["1", "2", "auto", first],
        ["2", "2", "auto", first],
        ["0", "1.0", "gaussian", "second.npz"],
    ]
    ksse("audit", "-m", *quick[:3], HERE).refused("holds a sweep of `ksse run`")


def test_a_sweep_extends_after_its_data_have_moved(ksse, quick, make_features, tmp_path):
    make_features(tmp_path / "mine.npz")
    ksse("-m", *quick, "data.path=mine.npz", "seed=0,1", HERE).succeeded()
    shutil.move(tmp_path / "mine.npz", tmp_path / "moved.npz")
    ksse("resume", "sweep/1", "data.path=moved.npz").succeeded()
    make_features(tmp_path / "moved.npz", seed=1)
    ksse("-m", *quick, "data.path=moved.npz", "seed=0,1,2", HERE).refused("1 of 3")
    sweep = open_runs(tmp_path / "sweep")
    assert sweep.axes == {"seed": ["0", "1", "2"]}
    assert "data have changed" in sweep.jobs[2].error


def test_a_mistyped_sweep_leaves_no_mark_on_the_corrected_one(ksse, quick, tmp_path):
    ksse("-m", *quick, "data.path=absent.npz", "seed=0,1", HERE).refused("2 of 2")
    ksse("-m", *quick, "seed=0,1", HERE).succeeded()
    assert open_runs(tmp_path / "sweep").axes == {"seed": ["0", "1"]}


def test_a_random_search_grows_with_its_budget(ksse, quick, tmp_path):
    search = ["-m", *quick, "hydra/sweeper=random", "affinity.width=interval(0.5,2)", "seed=0,1"]
    ksse(*search, HERE).refused("hydra.sweeper.budget is required")
    ksse(*search, "hydra.sweeper.budget=2", HERE).succeeded()
    assert "Launching 2 of 4" in ksse(*search, "hydra.sweeper.budget=5", HERE).succeeded().err
    sweep = open_runs(tmp_path / "sweep")
    widths = [job.config["affinity"]["width"] for job in sweep.jobs]
    assert widths == [float(choices["affinity.width"]) for choices in sweep.choices]
    assert len(set(widths)) == 2
