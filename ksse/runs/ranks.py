"""One run on several processes. Rank 0 owns the directory, and the others follow it.

torchrun starts every rank itself. Lightning's DDP starts the others from rank 0, by repeating
its command line.
"""

import atexit
import os
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from ksse.errors import InputError
from ksse.torchrun import under_torchrun

_DIRECTORY = "KSSE_RUN_DIR"
# The other ranks wait while rank 0 fits the baselines. If it dies, torchrun ends them at once.
_PATIENCE = timedelta(days=1)


def _is_lightning_child() -> bool:
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    return _DIRECTORY in os.environ and not is_first and not under_torchrun()


def is_follower() -> bool:
    return _is_lightning_child() or (under_torchrun() and os.environ["RANK"] != "0")


def refuse_several(setting: str) -> NoReturn:
    raise InputError(
        f"a sweep runs each job in one process, so drop {setting}: cache features on all GPUs "
        "with `ksse extract`, and spread the jobs with hydra/launcher=joblib or slurm"
    )


def refuse_torchrun() -> None:
    if under_torchrun():
        refuse_several("torchrun")


def lead(path: Path) -> None:
    """Tell the other ranks, present or future, which directory is being executed."""
    os.environ[_DIRECTORY] = str(path)
    if under_torchrun():
        _broadcast(str(path))


def leaders_directory() -> Path:
    return Path(os.environ[_DIRECTORY] if _is_lightning_child() else _broadcast(""))


def _broadcast(text: str) -> str:
    import torch
    from torch import distributed

    from ksse.devices import usable_gpus

    if gpus := usable_gpus():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % gpus)
    # NCCL refuses two ranks on one GPU.
    one_each = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= gpus
    backend = "cpu:gloo,cuda:nccl" if one_each else "gloo"
    distributed.init_process_group(backend, timeout=_PATIENCE)

    @atexit.register
    def leave() -> None:
        if distributed.is_initialized():
            distributed.destroy_process_group()

    message = [text]
    distributed.broadcast_object_list(message, src=0)
    return message[0]
