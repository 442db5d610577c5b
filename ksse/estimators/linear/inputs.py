"""The two ways in which the head scales its input."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.nn.functional import normalize

from ksse.arrays import row_chunks
from ksse.estimators.scaling import ChannelScale

UNIT_LENGTH, STANDARDISED = "unit_length", "standardised"
_ROWS_FOR_VARIANCES = 60  # the variances of fewer rows are mostly chance


@dataclass(frozen=True)
class HeadInput:
    """Maps rows that some `ChannelScale` has scaled to the input of logistic regression.

    With `unscale`, a row is first taken back to its own units and divided by its length. Either
    way, the channels that vary end up with a mean of 0 and an average variance of 1.
    """

    scale: ChannelScale
    unscale: ChannelScale | None = None

    @classmethod
    def standardised(cls, rows: torch.Tensor) -> Self:
        return cls(ChannelScale.of_rows(rows))

    @classmethod
    def unit_length(cls, rows: torch.Tensor, units: ChannelScale) -> Self:
        """`rows` were scaled by `units`.

        Each channel is divided by the root of its variance plus a multiple of the average variance.
        Full standardisation would magnify the channels that hold little but noise, and from a few
        rows it loses up to 17 points of accuracy.
        """
        unscale = units.inverse()
        measured = ChannelScale.of_chunks(normalize(unscale.exact(c)) for c in row_chunks(rows))
        varies = measured.factor > 0
        if not varies.any():
            return cls(measured, unscale)
        variance = measured.factor[varies] ** -2
        damped = variance + (1 + (_ROWS_FOR_VARIANCES / len(rows)) ** 2) * variance.mean()
        factor = torch.zeros_like(measured.factor)
        factor[varies] = (damped * (variance / damped).mean()).rsqrt()
        return cls(ChannelScale(measured.centre, factor), unscale)

    @property
    def name(self) -> str:
        return STANDARDISED if self.unscale is None else UNIT_LENGTH

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return self.scale(rows if self.unscale is None else normalize(self.unscale.exact(rows)))

    def state(self) -> dict[str, Any]:
        return {"scale": self.scale.state(), "unscale": self.unscale and self.unscale.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        unscale = state["unscale"]
        return cls(ChannelScale(**state["scale"]), unscale and ChannelScale(**unscale))
