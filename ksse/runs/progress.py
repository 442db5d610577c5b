"""Progress messages on the terminal."""

import logging


def show_progress(prefix: str = "") -> None:
    logging.raiseExceptions = False  # a full disk gets one line, not one traceback a message
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(prefix + "%(message)s"))
    logger = logging.getLogger("ksse")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
