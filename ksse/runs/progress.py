"""Progress messages on the terminal."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


def show_progress(prefix: str = "") -> None:
    logging.raiseExceptions = False  # a full disk gets one line, not one traceback a message
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(prefix + "%(message)s"))
    logger = logging.getLogger("ksse")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


@contextmanager
def muted(level: int) -> Iterator[None]:
    """Drop messages up to `level`, where many small solves would each report."""
    before = logging.root.manager.disable
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(before)
