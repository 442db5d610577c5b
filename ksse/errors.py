"""Errors that the command line prints as one line, without a traceback."""


class KSSEError(Exception):
    """A failure whose message names the cause and, where there is one, the remedy."""


class InputError(KSSEError, ValueError):
    """Data, a file or a setting that ksse cannot use."""


class ConvergenceError(KSSEError, RuntimeError):
    """An iteration ended before it met its tolerance."""


class BackendError(KSSEError, RuntimeError):
    """A compute back end is missing or gives wrong answers."""
