"""From a sweep's overrides to the cells that it runs: a whole grid, or a random sample of one."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import (
    IntervalSweep,
    Override,
    Quote,
    QuotedString,
    Transformer,
    ValueType,
)

from ksse.errors import InputError
from ksse.runs.settings import SEED, flatten, is_condition, is_within

_DRAWS_PER_CELL = 1000  # after this many repeats for each cell, the axes hold no new one


@dataclass(frozen=True)
class Cell:
    """One job's overrides, and its value on each axis."""

    overrides: list[str]
    choices: dict[str, str]


def effective_overrides(lines: list[str], loader: Any) -> list[Override]:
    """Parse `lines`, and drop each axis that a later override replaces, whatever its prefix."""
    kept: list[Override] = []
    for later in OverridesParser.create(config_loader=loader).parse_overrides(lines):
        if later.is_hydra_override():
            continue
        for position, earlier in reversed(list(enumerate(kept))):
            if _replaces(later, earlier, loader):
                del kept[position]
                if earlier.is_add() and _key(earlier) == _key(later) and not later.is_delete():
                    later.type = earlier.type
        kept.append(later)
    return kept


def grid_cells(overrides: list[Override]) -> list[Cell]:
    axes = {_key(axis): _values(axis) for axis in overrides if axis.is_sweep_override()}
    return [_cell(overrides, values) for values in _crossed(axes)]


def random_cells(overrides: list[Override], budget: Any, seed: Any) -> list[Cell]:
    """Distinct draws, each crossed with every seed and condition so that they stay comparable.

    A larger budget repeats the draws of a smaller one first, so a search can be extended.
    """
    if type(budget) is not int or type(seed) is not int:
        raise InputError("hydra.sweeper.budget and hydra.sweeper.seed must be whole numbers")
    axes = {_key(axis): axis for axis in overrides if axis.is_sweep_override()}
    drawn = {key: axis for key, axis in axes.items() if key != SEED and not is_condition(key)}
    repeats = list(_crossed({key: _values(axes[key]) for key in axes if key not in drawn}))
    if not drawn:
        raise InputError("random search has nothing to draw: sweep a setting, as in KEY=a,b,c")
    if budget < len(repeats):
        raise InputError(
            f"hydra.sweeper.budget is {budget}, but each draw takes {len(repeats)} job(s): "
            "one for each seed and condition"
        )
    streams = [_draws(axis, random.Random(f"{seed} {key}")) for key, axis in drawn.items()]
    wanted, found = budget // len(repeats), {}
    for _, draw in zip(range(wanted * _DRAWS_PER_CELL), zip(*streams, strict=True), strict=False):
        found[draw] = dict(zip(drawn, draw, strict=True))
        if len(found) == wanted:
            break
    return [_cell(overrides, draw | repeat) for draw in found.values() for repeat in repeats]


def with_first_values(lines: list[str], loader: Any) -> list[str]:
    """Each swept config group at its first option, so that keys of that option can be set."""
    parsed = OverridesParser.create(config_loader=loader).parse_overrides(lines)
    return [
        f"{override.get_key_element()}={_values(override)[0]}"
        if override.is_choice_sweep() and _is_group(override, loader)
        else line
        for line, override in zip(lines, parsed, strict=True)
    ]


def _key(override: Override) -> str:
    return override.get_key_element().lstrip("+~")


def _is_group(override: Override, loader: Any) -> bool:
    is_listed = loader.get_group_options(override.key_or_group)
    return bool(is_listed) and not override.is_hydra_override() and not _is_mapping(override)


def _is_mapping(override: Override) -> bool:
    is_listed = override.is_choice_sweep() and override.value_type != ValueType.GLOB_CHOICE_SWEEP
    return isinstance(next(override.sweep_iterator()) if is_listed else override.value(), dict)


def _written_keys(override: Override) -> set[str]:
    values = override.sweep_iterator() if override.is_choice_sweep() else [override.value()]
    return {key for value in values for key in flatten({_key(override): value}, ".")}


def _replaces(later: Override, earlier: Override, loader: Any) -> bool:
    if _is_group(later, loader) or _is_group(earlier, loader):
        # Hydra chooses a group's option first, and then sets the keys within it.
        return _key(later) == _key(earlier) and not _is_mapping(later)
    if not earlier.is_sweep_override():
        return _key(later) == _key(earlier) and later.is_sweep_override()
    written = _written_keys(later)
    covered = [any(is_within(key, other) for other in written) for key in _written_keys(earlier)]
    if any(covered) and not all(covered):
        raise InputError(
            f"{later.input_line} overrides part of the axis {earlier.input_line}: "
            "sweep each key by itself"
        )
    return any(covered)


def _values(axis: Override) -> list[Any]:
    if axis.is_interval_sweep():
        raise InputError(
            f"{axis.input_line} cannot be listed: give its values, or draw a setting from it with "
            "hydra/sweeper=random hydra.sweeper.budget=JOBS"
        )
    if not (values := list(dict.fromkeys(axis.sweep_iterator(_as_typed)))):
        raise InputError(f"{axis.input_line} holds no value")
    return values


def _as_typed(value: Any) -> str:
    """Hydra's choice() drops the quotes that a path may need."""
    return Transformer.str(QuotedString(value, Quote.single) if isinstance(value, str) else value)


def _crossed(axes: dict[str, list[str]]) -> Iterator[dict[str, str]]:
    return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def _draws(axis: Override, generator: random.Random) -> Iterator[str]:
    interval: Any = axis.value()
    if not isinstance(interval, IntervalSweep):
        values = _values(axis)
        while True:
            yield generator.choice(values)
    low, high = sorted([interval.start or 0, interval.end or 0])
    is_whole, is_log = isinstance(interval.start, int), "log" in interval.tags
    if is_log and low <= 0:
        raise InputError(f"{axis.input_line} needs positive ends for a logarithmic draw")
    top = high + is_whole
    while True:
        share = generator.random()
        value = low * (top / low) ** share if is_log else low + (top - low) * share
        yield str(min(high, max(low, math.floor(value) if is_whole else float(f"{value:.4g}"))))


def _cell(overrides: list[Override], values: dict[str, str]) -> Cell:
    lines, choices = [], {}
    for override in overrides:
        if override.is_sweep_override():
            value = values[_key(override)]
            choices[_key(override)] = _unquoted(value)
        else:
            _, has_value, value = str(override.input_line).partition("=")
            if not has_value:
                lines.append(override.get_key_element())
                continue
        lines.append(f"{override.get_key_element()}={value}")
    return Cell(lines, choices)


def _unquoted(value: str) -> str:
    if not value.startswith(("'", '"')):
        return value
    return str(OverridesParser.create().parse_override(f"key={value}").value())
