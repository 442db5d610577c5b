"""What the audit varies."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ksse.arrays import whole_number
from ksse.errors import InputError

PAPER_SIZE = 45_000


class Cell(NamedTuple):
    column_weight: int
    nodes_per_class: int
    thawed_per_class: int

    @property
    def name(self) -> str:
        return "cell-{}-{}-{}".format(*self)


@dataclass(frozen=True)
class AuditGrid:
    """Each axis is walked with the other two at their `best`, which is where the paper's was."""

    column_weight: list[int]
    nodes_per_class: list[int]
    thawed_per_class: list[int]
    fit_to_data: bool = True

    def __post_init__(self) -> None:
        for axis in Cell._fields:
            values = getattr(self, axis)
            listed = values if isinstance(values, list) else []
            if len({whole_number(value, f"grid.{axis}") for value in listed}) < 2:
                raise InputError(f"grid.{axis} must list at least two values, not {values!r}")
        if min(self.nodes_per_class) <= max(self.thawed_per_class):
            raise InputError("grid.nodes_per_class must all be above grid.thawed_per_class")

    @property
    def best(self) -> Cell:
        return Cell(max(self.column_weight), max(self.nodes_per_class), min(self.thawed_per_class))

    def along(self, axis: str) -> list[Cell]:
        return [self.best._replace(**{axis: value}) for value in sorted(set(getattr(self, axis)))]

    @property
    def cells(self) -> list[Cell]:
        return list(dict.fromkeys(cell for axis in Cell._fields for cell in self.along(axis)))

    @property
    def smallest(self) -> Cell:
        return self.along("nodes_per_class")[0]

    @property
    def sparsest(self) -> Cell:
        """Surgery is tried here, where the shifts have the most room to move."""
        return self.along("column_weight")[0]

    def fitted_to(self, classes: int, samples: int) -> "AuditGrid":
        """The counts per class, in the same ratios, as near the paper's size as the data can fill.

        Rows are repeated only where the smallest graph would otherwise be too small for its degree.
        """
        if not self.fit_to_data:
            return self
        unit, best = math.gcd(*self.nodes_per_class, *self.thawed_per_class), self.best
        most = min(
            unit * samples // (classes * (best.nodes_per_class - best.thawed_per_class)),
            unit * PAPER_SIZE // (classes * best.nodes_per_class),
        )
        least = unit * (2 * best.column_weight + 1) / (classes * min(self.nodes_per_class))
        step = max(most, math.ceil(least))
        return replace(
            self,
            nodes_per_class=[count // unit * step for count in self.nodes_per_class],
            thawed_per_class=[count // unit * step for count in self.thawed_per_class],
        )
