"""Where the files that ship with ksse live."""

from pathlib import Path
from typing import Literal


def shipped_directory(name: Literal["configs", "kernels"]) -> Path:
    """A wheel holds these inside the package; a checkout holds them beside it."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name
