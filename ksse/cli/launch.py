"""Start a run or a sweep: write down the whole plan, then execute it as `ksse resume` would."""

import logging
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from ksse.cli import axes
from ksse.cli.arguments import parse_arguments
from ksse.cli.compose import (
    hydra_session,
    job_environment,
    primary_config,
    resolved,
    unresolved,
    without_null_groups,
)
from ksse.cli.config_checks import refuse_deletions, refuse_secrets, refuse_unknown_keys
from ksse.cli.introspection import answer_question
from ksse.cli.jobs import follow, run_alone
from ksse.cli.launchers import launcher_settings, run_sweep
from ksse.errors import InputError
from ksse.runs import ranks
from ksse.runs.directory import RunDirectory, new_record
from ksse.runs.repair import mend
from ksse.runs.settings import interpolations
from ksse.runs.sweep import PlannedJob, Sweep, plan_sweep

logger = logging.getLogger(__name__)
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL", re.IGNORECASE)


def launch(command: str, argv: list[str]) -> int:
    """Run `ksse.cli.commands.<command>.execute` on configs/<command>.yaml, once or as a sweep."""
    arguments = parse_arguments(command, argv)
    if arguments.multirun:
        ranks.refuse_torchrun()
    if ranks.is_follower():
        return follow()
    overrides = arguments.overrides
    with hydra_session(command, arguments.config_dir, overrides) as loader:
        name = primary_config(command, arguments)
        first = without_null_groups(axes.with_first_values(overrides, loader))
        if answer_question(arguments, name, first):
            return 0
        refuse_secrets(overrides)
        refuse_deletions(command, overrides)
        composed = loader.load_configuration(name, first, RunMode.MULTIRUN)
        _refuse_unsupported(composed)
        if not (arguments.multirun or composed.hydra.mode == RunMode.MULTIRUN):
            parsed = OverridesParser.create().parse_overrides(overrides)
            loader.validate_sweep_overrides_legal(parsed, RunMode.RUN, True)
            planned: Any = _plan_run(command, composed)
        else:
            ranks.refuse_torchrun()
            planned, numbers = _plan_sweep(command, composed, overrides, loader)
    return run_sweep(planned, numbers=numbers) if isinstance(planned, Sweep) else run_alone(planned)


def _is_random(composed: DictConfig) -> bool:
    return composed.hydra.runtime.choices["hydra/sweeper"] == "random"


def _refuse_unsupported(composed: DictConfig) -> None:
    hydra = composed.hydra
    if hydra.job.chdir or hydra.callbacks:
        raise InputError("ksse does not support hydra.job.chdir or hydra.callbacks")
    if not (_is_random(composed) or hydra.sweeper._target_.endswith("BasicSweeper")):
        raise InputError("ksse has two sweepers: hydra/sweeper=basic and hydra/sweeper=random")


def _record(command: str, composed: DictConfig, directory: Path) -> dict[str, Any]:
    with flag_override(composed.hydra, "readonly", False):
        composed.hydra.runtime.output_dir = str(directory)
    config = resolved(composed)
    refuse_unknown_keys(command, config)
    refuse_secrets(config)
    # As typed: an interpolation in an override means something only at the key that it sets.
    overrides: Any = OmegaConf.to_container(composed.hydra.overrides.task, resolve=False)
    return new_record(command, config, overrides) | {
        "groups": {
            group: option or "null"
            for group, option in composed.hydra.runtime.choices.items()
            if not group.startswith("hydra/") and (option or group not in config)
        },
        "derived": interpolations(unresolved(composed)),
        "environment": _saved_environment(composed),
    }


def _saved_environment(composed: DictConfig) -> dict[str, str]:
    """A secret or a copied variable is not saved. Jobs inherit it from this process."""
    saved = job_environment(composed)
    for name in list(saved):
        if _SECRET_NAME.search(name) or name in composed.hydra.job.env_copy:
            os.environ[name] = saved.pop(name)
    refuse_secrets(saved)
    return saved


def _plan_run(command: str, composed: DictConfig) -> RunDirectory:
    if composed.hydra.sweeper.params or _is_random(composed):
        logger.warning("This is one run, so hydra.sweeper has no effect: add -m to sweep")
    directory = RunDirectory(Path(composed.hydra.run.dir).expanduser().absolute())
    record = _record(command, composed, directory.path)
    # Slurm requeues a script by running it again from the top.
    is_requeued = "SLURM_RESTART_COUNT" in os.environ
    if is_requeued and directory.exists and directory.config == record["config"]:
        return directory
    return RunDirectory.create(directory.path, record)


def _plan_sweep(
    command: str, composed: DictConfig, overrides: list[str], loader: Any
) -> tuple[Sweep, list[int]]:
    sweeper = composed.hydra.sweeper
    grid = [f"{key}={values}" for key, values in _axes_in_files(composed).items()]
    effective = axes.effective_overrides([*grid, *overrides], loader)
    if _is_random(composed):
        cells = axes.random_cells(effective, sweeper.budget, sweeper.seed)
    else:
        cells = axes.grid_cells(effective)
    path = Path(composed.hydra.sweep.dir).expanduser().absolute()
    launcher = _launcher(composed, overrides)

    jobs = []
    for cell in cells:
        job = loader.load_sweep_config(composed, without_null_groups(cell.overrides))
        if _axes_in_files(job) != _axes_in_files(composed):
            raise InputError("the swept configs have axes of their own: run one at a time")
        jobs.append(partial(_planned_job, command, path, job, cell.choices))
    if not RunDirectory(path).exists:
        mend(path)
    return plan_sweep(path, jobs, launcher)


def _axes_in_files(composed: DictConfig) -> dict[str, Any]:
    params = composed.hydra.sweeper.params
    return dict(params.items_ex(resolve=False)) if params else {}


def _planned_job(
    command: str, sweep: Path, job: DictConfig, choices: dict[str, str], number: int
) -> PlannedJob:
    with flag_override(job.hydra, ["readonly", "struct"], False):
        job.hydra.job.id = job.hydra.job.num = number
    folder = str(job.hydra.sweep.subdir)
    record = _record(command, job, sweep / folder)
    for section in ("extraction", "compute"):
        if record["config"].get(section, {}).get("devices", 1) != 1:
            ranks.refuse_several(f"{section}.devices")
    return PlannedJob(folder, choices, record)


def _launcher(composed: DictConfig, overrides: list[str]) -> dict[str, Any]:
    launcher = launcher_settings(composed.hydra.launcher, overrides)
    if launcher.get("tasks_per_node", 1) * launcher.get("nodes", 1) > 1:
        ranks.refuse_several("the launcher's extra tasks and nodes")
    refuse_secrets(launcher)
    sweep_dir = str(composed.hydra.sweep.dir)
    if launcher.get("submitit_folder", "").startswith(f"{sweep_dir}/"):
        # The launcher's logs must follow the sweep when it moves.
        inside = launcher["submitit_folder"].removeprefix(sweep_dir)
        launcher["submitit_folder"] = "${hydra.sweep.dir}" + inside
    return launcher
