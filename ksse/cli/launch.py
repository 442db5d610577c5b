"""Start a run or a sweep: write down the whole plan, then execute it as `ksse resume` would."""

import os
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from ksse.cli.arguments import parse_arguments
from ksse.cli.compose import hydra_session, primary_config, resolved, show
from ksse.cli.config_checks import refuse_secrets, refuse_unknown_keys
from ksse.cli.jobs import follow, run_alone
from ksse.cli.launchers import run_sweep
from ksse.errors import InputError
from ksse.runs import ranks
from ksse.runs.directory import RunDirectory, new_record
from ksse.runs.sweep import PlannedJob, Sweep, create_sweep, open_runs


def launch(command: str, argv: list[str]) -> int:
    """Run `ksse.cli.commands.<command>.execute` on configs/<command>.yaml, once or as a sweep."""
    arguments = parse_arguments(command, argv)
    if arguments.multirun:
        ranks.refuse_torchrun()
    if ranks.is_follower():
        return follow()
    with hydra_session(command, arguments.config_dir, arguments.overrides) as loader:
        name = primary_config(command, arguments)
        composed = loader.load_configuration(name, arguments.overrides, RunMode.MULTIRUN)
        if arguments.cfg:
            show(composed, arguments)
            return 0
        refuse_secrets(arguments.overrides)
        _apply_job_settings(composed.hydra)
        if arguments.multirun or composed.hydra.mode == RunMode.MULTIRUN:
            ranks.refuse_torchrun()
            planned: Sweep | RunDirectory = _plan_sweep(command, composed, loader)
        else:
            loader.validate_sweep_overrides_legal(
                OverridesParser.create().parse_overrides(arguments.overrides), RunMode.RUN, True
            )
            planned = _plan_run(command, composed)
    return run_sweep(planned, []) if isinstance(planned, Sweep) else run_alone(planned)


def _apply_job_settings(hydra: DictConfig) -> None:
    if hydra.job.chdir or hydra.callbacks or not hydra.sweeper._target_.endswith("BasicSweeper"):
        raise InputError("ksse does not support hydra.job.chdir, hydra.callbacks or other sweepers")
    os.environ.update(hydra.job.env_set)  # jobs inherit them from this process


def _record(command: str, composed: DictConfig) -> dict[str, Any]:
    config = resolved(composed)
    refuse_unknown_keys(command, config)
    refuse_secrets(config)
    return new_record(command, config, _overrides(composed))


def _overrides(composed: DictConfig) -> Any:
    """As typed: an interpolation in one means something only at the key that it sets."""
    return OmegaConf.to_container(composed.hydra.overrides.task, resolve=False)


def _plan_run(command: str, composed: DictConfig) -> RunDirectory:
    record = _record(command, composed)
    directory = RunDirectory(Path(composed.hydra.run.dir).expanduser().absolute())
    if _is_requeued() and directory.exists and directory.config == record["config"]:
        return directory
    return RunDirectory.create(directory.path, record)


def _is_requeued() -> bool:
    """Slurm requeues a script by running it again from the top."""
    return "SLURM_RESTART_COUNT" in os.environ


def _plan_sweep(command: str, composed: DictConfig, loader: Any) -> Sweep:
    grid = [f"{key}={values}" for key, values in (composed.hydra.sweeper.params or {}).items()]
    parser = OverridesParser.create(config_loader=loader)
    parsed = parser.parse_overrides([*grid, *_overrides(composed)])
    last = {override.get_key_element(): override for override in parsed}
    swept = [key for key, override in last.items() if override.is_sweep_override()]
    path = Path(composed.hydra.sweep.dir).expanduser().absolute()
    launcher = _launcher(composed)

    planned = []
    for number, overrides in enumerate(BasicSweeper.split_arguments(parsed, None)[0]):
        job = loader.load_sweep_config(composed, overrides)
        with open_dict(job):
            job.hydra.job.id = job.hydra.job.num = number
        record = _record(command, job)
        for section in ("extraction", "compute"):
            if record["config"].get(section, {}).get("devices", 1) != 1:
                ranks.refuse_several(f"{section}.devices")
        values = dict(override.split("=", 1) for override in overrides if "=" in override)
        choices = {key.lstrip("+"): values[key].strip("'") for key in swept}
        planned.append(PlannedJob(str(job.hydra.sweep.subdir), choices, record))

    if _is_requeued() and (path / "sweep.json").exists():
        earlier = open_runs(path)
        if [job.config for job in earlier.jobs] == [job.record["config"] for job in planned]:
            return earlier
    return create_sweep(path, planned, launcher)


def _launcher(composed: DictConfig) -> dict[str, Any]:
    launcher: Any = OmegaConf.to_container(composed.hydra.launcher, resolve=True)
    if launcher.get("tasks_per_node", 1) * launcher.get("nodes", 1) > 1:
        ranks.refuse_several("the launcher's extra tasks and nodes")
    refuse_secrets(launcher)
    sweep_dir = str(composed.hydra.sweep.dir)
    if launcher.get("submitit_folder", "").startswith(f"{sweep_dir}/"):
        # The launcher's logs must follow the sweep when it moves.
        inside = launcher["submitit_folder"].removeprefix(sweep_dir)
        launcher["submitit_folder"] = "${hydra.sweep.dir}" + inside
    return launcher
