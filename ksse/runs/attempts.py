"""One try at a run, and the record of how it ended. The caller holds the directory's lock."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ksse.runs.directory import RunDirectory
from ksse.runs.failures import describe
from ksse.runs.loggers import Logger
from ksse.runs.provenance import provenance
from ksse.runs.run import Run, remove_partial_files
from ksse.storage import write_text


@contextmanager
def attempt(directory: RunDirectory) -> Iterator[Run]:
    directory.check_config()
    record = directory.record
    # A finished run that is being added to stays finished, whatever happens now.
    finished = record["state"] == "finished"
    try:
        remove_partial_files(directory.path)
        remove_partial_files(directory.path / "stages")
        (directory.path / "traceback.txt").unlink(missing_ok=True)
        directory.update(state="finished" if finished else "running", error=None)
        directory.update(attempts=[*record["attempts"], provenance(record["config"].get("seed"))])
        with _log_file(directory.path / "log.txt"):
            yield Run(directory)
        directory.update(state="finished")
    except BaseException as error:
        if not finished:
            # With the disk full this fails too. The run then reads as interrupted.
            with suppress(OSError):
                _record_ending(directory, error)
        raise


@contextmanager
def logging_to(logger: Logger, run: Run) -> Iterator[None]:
    run.attach(logger)
    succeeded = False
    try:
        yield
        succeeded = True
    finally:
        logger.finish(succeeded)


def _record_ending(directory: RunDirectory, error: BaseException) -> None:
    if isinstance(error, Exception):
        directory.update(state="failed", error=describe(error))
        write_text(directory.path / "traceback.txt", "".join(traceback.format_exception(error)))
    else:
        directory.update(state="interrupted")


@contextmanager
def _log_file(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logging.getLogger("ksse").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("ksse").removeHandler(handler)
        handler.close()
