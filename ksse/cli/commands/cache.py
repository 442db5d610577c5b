"""`ksse cache`: list what the cache holds, or prune it."""

import argparse
import time
from datetime import datetime
from typing import TYPE_CHECKING

from ksse.cli.arguments import SUBCOMMANDS
from ksse.errors import InputError

if TYPE_CHECKING:
    from ksse.features.inventory import Entry

_DAY = 86_400


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if arguments.action == "list" and (arguments.all or arguments.dry_run):
        parser.error("--all and --dry-run go with `ksse cache prune`")
    if not (arguments.older_than is None or arguments.older_than >= 0):
        parser.error("--older-than takes a number of days, 0 or more")

    from ksse.data.cache import resolve_cache_dir
    from ksse.features.inventory import entries, refuse_if_busy, remove_leftovers

    cache = resolve_cache_dir(arguments.cache_dir)
    chosen = _chosen(entries(cache), arguments)
    if arguments.action == "list":
        print(f"The cache is in {cache} (KSSE_CACHE_DIR), and holds {_listed(chosen)}")
        return 0
    if not (arguments.all or arguments.names or arguments.older_than is not None):
        chosen = []
    if arguments.dry_run:
        print(f"Would remove {_listed(chosen)}")
        return 0
    refuse_if_busy(cache)
    removed = _listed(chosen)
    for entry in chosen:
        entry.remove()
    print(f"Removed {remove_leftovers(cache)} damaged or half-written file(s).")
    print(
        f"Removed {removed}"
        if chosen
        else "To remove features, name them, or give --older-than DAYS or --all."
    )
    return 0


def _chosen(entries: list["Entry"], arguments: argparse.Namespace) -> list["Entry"]:
    for name in arguments.names:
        if not name or not any(entry.matches(name) for entry in entries):
            raise InputError(f"the cache holds nothing called {name!r}; `ksse cache` lists it")
    if arguments.names:
        entries = [entry for entry in entries if any(map(entry.matches, arguments.names))]
    if arguments.older_than is not None:  # Only features note when they are used.
        limit = time.time() - arguments.older_than * _DAY
        entries = [entry for entry in entries if entry.is_features and entry.last_used < limit]
    return entries


def _listed(entries: list["Entry"]) -> str:
    if not entries:
        return "nothing."
    sizes = [entry.size for entry in entries]
    lines = [
        f"{sum(sizes) / 1e6:,.1f} MB:",
        f"{'id':<10}{'MB':>10}{'images':>11}  {'last used':<10}  holds",
    ]
    for entry, size in zip(entries, sizes, strict=True):
        images = "" if (count := entry.images()) is None else f"{count:,}"
        day = datetime.fromtimestamp(entry.last_used).date()
        lines.append(f"{entry.id:<10}{size / 1e6:>10,.1f}{images:>11}  {day}  {entry.title}")
    return "\n".join(lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ksse cache", description=SUBCOMMANDS["cache"])
    add = parser.add_argument
    add(
        "action",
        nargs="?",
        choices=["list", "prune"],
        default="list",
        help="prune alone removes only damaged and half-written files",
    )
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help="an id from the list, or the start of a backbone's name",
    )
    add("--older-than", type=float, metavar="DAYS", help="features that were last used before then")
    add("--all", action="store_true", help="prune everything")
    add("--dry-run", action="store_true", help="say what would be removed")
    add("--cache-dir", metavar="DIR", help="by default KSSE_CACHE_DIR, or the user's cache folder")
    return parser
