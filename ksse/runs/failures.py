"""What went wrong, in one line."""

import errno

from ksse.errors import KSSEError

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def describe(error: BaseException) -> str:
    if full := _full_disk(error):
        return f"cannot write ({full.strerror}): free some disk space"
    message = " ".join(str(error).split())
    return message if is_expected(error) else f"{type(error).__name__}: {message}"


def is_expected(error: BaseException) -> bool:
    """Whether the message says it all, so that nobody needs the traceback."""
    return isinstance(error, KSSEError | OSError) or _full_disk(error) is not None


def _full_disk(error: BaseException | None) -> OSError | None:
    # torch reports a failed write as a RuntimeError about its archive, so follow the chain.
    while error is not None:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return error
        error = error.__context__
    return None
