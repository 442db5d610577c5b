"""What works in any Hydra program works here."""

import pytest

from ksse import InputError
from ksse.cli.compose import compose
from ksse.runs.directory import RunDirectory, new_record
from ksse.runs.sweep import open_runs

WATCHER = ["+methods.own._target_=tests.runs.outside.watcher", "+methods.own.ledger_path=ledger"]


def experiment(folder, content, name="mine"):
    (folder / "experiment").mkdir(exist_ok=True)
    (folder / f"experiment/{name}.yaml").write_bytes(content)
    return compose("run", ["--config-dir", str(folder), f"experiment={name}"])


@pytest.mark.parametrize(
    "start",
    [
        b"# @package _global_\n",
        b"# my experiment\n# @package _global_\n",
        b"---\n# @package _global_\n",
        b"\xef\xbb\xbf# @package _global_\r\n",
        b"# @author me and you\n#@package\t_global_  # at the root\n",
        b"# long\n" * 200 + b"# @package _global_\n",
        b"",
    ],
)
def test_an_experiment_takes_effect_however_it_begins(tmp_path, start):
    assert experiment(tmp_path, start + b"labels_per_class: 9\n")["labels_per_class"] == 9


def test_a_users_experiment_is_not_hidden_by_a_shipped_one(tmp_path):
    assert experiment(tmp_path, b"seed: 9\n", name="few_labels")["seed"] == 9


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("# café\nseed: 1\n".encode("cp1252"), "mine.yaml is not UTF-8"),
        ("seed: 1\n".encode("utf-16"), "mine.yaml is not UTF-8"),
        (b"# @package\nseed: 1\n", "needs one package"),
        (b"# @package global\nseed: 1\n", "no key global"),
        (b"# @package experiment\nseed: 1\n", "_global_"),
        (b"seed: [1\n", "mine.yaml"),
        (b"- seed\n", "mine.yaml"),
    ],
)
def test_an_experiment_that_cannot_take_effect_is_refused(tmp_path, content, phrase):
    with pytest.raises(InputError, match=phrase):
        experiment(tmp_path, content)


def test_each_job_gets_its_own_variables_and_no_secret_is_saved(ksse, quick, tmp_path):
    variables = [
        "+hydra.job.env_set.MINE=job-${hydra:job.num}",
        "+hydra.job.env_set.MY_TOKEN=s3cr3t",
    ]
    grid = [*WATCHER, "+methods.own.variable=MINE,MY_TOKEN", "seed=0,1", "hydra.sweep.dir=sweep"]
    ksse("-m", *quick, *variables, *grid).succeeded()
    (tmp_path / "sweep/1/results.json").unlink()
    ksse("resume", "sweep/1").succeeded()
    seen = [line.split()[0] for line in (tmp_path / "ledger").read_text().splitlines()]
    assert seen == ["job-0", "job-1", "s3cr3t", "s3cr3t", "job-1"]
    assert not any("s3cr3t" in path.read_text() for path in tmp_path.glob("sweep/**/*.json"))


def test_a_run_knows_its_directory_and_needs_no_logger(ksse, quick, tmp_path):
    notes = ["+notes.out=${hydra:runtime.output_dir}", "+notes.data_path=../as typed"]
    variable = ["+hydra.job.env_set.N=4", "+notes.n=${oc.env:N}"]
    ksse(*quick, *notes, *variable, "~logger", "hydra.run.dir=run").succeeded()
    saved = RunDirectory(tmp_path / "run").config["notes"]
    assert saved == {"out": str(tmp_path / "run"), "data_path": "../as typed", "n": "4"}
    ksse(*quick, "~seed").refused("~seed removes a key")


def test_a_group_is_swept_with_null_and_with_keys_of_its_options(ksse, quick, tmp_path):
    grid = [
        "data=features,features",
        "surgery=null,star_domain",
        "~logger",
        "hydra.sweep.dir=sweep",
    ]
    ksse("-m", *quick[1:], *grid).succeeded()
    assert ["surgery" in job.config for job in open_runs(tmp_path / "sweep").jobs] == [False, True]


def test_a_single_value_is_a_list_of_one(tmp_path):
    config = compose("run", ["unsaved_methods=ksse_inductive", "logger=wandb", "logger.tags=new"])
    assert (config["unsaved_methods"], config["logger"]["tags"]) == (["ksse_inductive"], ["new"])
    assert compose("audit", ["grid.column_weight=28"])["grid"]["column_weight"] == [28]
    assert compose("pretrain", ["projector.widths=64"])["projector"]["widths"] == [64]
    experiment(tmp_path, b"seed: 9\n")
    assert compose("run", [f"hydra.searchpath=file://{tmp_path}", "+experiment=mine"])["seed"] == 9


def test_questions_about_the_config_run_nothing(ksse, tmp_path):
    assert ksse("--cfg", "job", "-p", "seed", "seed=7").succeeded().out == "7\n"
    shown = ksse("affinity=gaussian", "--cfg", "job", "-p", "affinity").succeeded().out
    assert shown.startswith("# @package affinity\n_target_: ksse.GaussianAffinity\n")
    ksse("--cfg", "job", "-p", "absent").refused("no key absent")
    assert "affinity: gaussian" in ksse("--info", "defaults-tree", "affinity=gaussian").out
    assert "Config search path" in ksse("extract", "--info", "data=cifar10").succeeded().out
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ksse affinity=ga", ["affinity=gaussian"]),
        ("ksse -m seed=0,1 --from run graph.col", ["graph.column_weight="]),
        ("ksse pretrain training.ep", ["training.epochs="]),
        ("ksse re", ["resume", "report"]),
        ("ksse report ", []),
    ],
)
def test_the_shell_completes(ksse, line, words):
    assert ksse("-sc", "query=bash", env={"COMP_LINE": line}).succeeded().out.split() == words


def test_the_advice_to_start_afresh_names_the_runs_own_command(ksse, tmp_path):
    RunDirectory.create(tmp_path / "run", new_record("pretrain", compose("pretrain", []), []))
    ksse("--from", "run").refused("`ksse pretrain --from run`")
    advice = ksse("resume", "run", "training.epochs=3").refused("cannot change").err.split(": ")[-1]
    assert advice.split()[:3] == ["ksse", "pretrain", "--from"]
    assert ksse(*advice.split()[1:], "--cfg", "job", "-p", "training.epochs").out == "3\n"
