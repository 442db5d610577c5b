"""Where ksse keeps what it can compute again, and how jobs take turns at it."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

logger = logging.getLogger(__name__)

_VARIABLE = "KSSE_CACHE_DIR"


def default_cache_dir() -> Path:
    return Path(os.environ.get(_VARIABLE) or platformdirs.user_cache_dir("ksse"))


def resolve_cache_dir(setting: str | Path | None) -> Path:
    return (default_cache_dir() if setting is None else Path(str(setting))).expanduser().absolute()


@contextmanager
def writing_to(cache_dir: Path) -> Iterator[None]:
    """Name the cache when its disk is full: it is seldom the disk that the user looks at."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or _VARIABLE in str(error):
            raise
        raise OSError(
            error.errno,
            f"{error.strerror} for the cache {cache_dir}; `ksse cache` prunes it, "
            f"and {_VARIABLE} moves it",
        ) from error


@contextmanager
def exclusively(cache_dir: Path, key: str, activity: str) -> Iterator[None]:
    """Hold an operating-system lock, which is released even if this process is killed."""
    (cache_dir / "locks").mkdir(parents=True, exist_ok=True)
    lock = FileLock(cache_dir / "locks" / f"{key}.lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        logger.info("Waiting for another job that is %s", activity)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
