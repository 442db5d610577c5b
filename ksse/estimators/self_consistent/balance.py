"""Class proportions, pulled towards the labelled rows' as far as the data show that they match.

A head fitted to a few labels favours some classes, and evening out its counts mends that. But if
the unlabelled rows really are skewed, evening out is the mistake. The two cases differ in the
mean of the unlabelled rows, which a skew moves away from the labelled rows' mean along the axes
that separate the classes. That test does not depend on the head's bias.
"""

from dataclasses import dataclass
from typing import Self

import torch

from ksse.estimators.self_consistent.discriminant import Discriminant

# Skew is the squared coefficient of variation of the proportions: 1 if half the classes are absent.
_SKEWS = torch.logspace(-2.5, 1, 15, dtype=torch.float64)
_HEAD_SKEW = 0.08  # typical of a head's own bias; a larger skew is taken to be real
_CLEAR_SKEW = 0.3
_ROWS_TO_COUNT = 3  # per class; smaller counts are mostly chance
_SWEEPS = 6
_LOG_FLOOR = -30.0


@dataclass(frozen=True)
class Balance:
    pull: float  # 1 enforces the `target` counts, and 0 ignores them
    target: torch.Tensor  # (K,)
    skewed: float  # from 0 to 1: how clearly the unlabelled rows have other proportions

    @classmethod
    def infer(cls, points: torch.Tensor, labels: torch.Tensor, head: Discriminant) -> Self:
        """`points` starts with the labelled rows, and `head` is a first fit to all of them."""
        known, classes = len(labels), len(head.means)
        unknown = len(points) - known
        shares = torch.bincount(labels, minlength=classes) / known
        if unknown == 0:
            return cls(0.0, 0 * shares, 0.0)
        shift = head.whitening @ (points[known:].mean(0) - points[:known].mean(0))
        means = ((head.means - shares @ head.means) * shares[:, None].sqrt()).cpu().double()
        # Along each axis that separates the classes, the shift is Gaussian: noise, plus skew.
        between, mixtures = torch.linalg.eigh(means @ means.T)
        between = between.clamp_(min=1e-9)
        squared_shift = (mixtures.T @ (means @ shift.cpu().double())).square() / between
        variance = 1 / known + (1 + between) / unknown + _SKEWS[:, None] * between / classes
        posterior = (-0.5 * (squared_shift / variance + variance.log()).sum(1)).softmax(0)
        pull = float(posterior @ (1 - _SKEWS / _HEAD_SKEW).clamp(min=0))
        pull *= unknown / (unknown + _ROWS_TO_COUNT * classes)
        return cls(pull, unknown * shares, float(posterior @ (_SKEWS / (_SKEWS + _CLEAR_SKEW))))

    def __call__(self, scores: torch.Tensor, known: int) -> tuple[torch.Tensor, torch.Tensor]:
        """softmax(scores + bias), and the bias (K,) that the rows after `known` call for."""
        odds = (scores - scores.amax(1, keepdim=True)).clamp_(min=_LOG_FLOOR).exp_()
        free, factors = odds[known:], torch.ones_like(self.target)
        for _ in range(_SWEEPS):  # Sinkhorn's iteration, with a soft constraint on the columns
            counts = factors * ((free @ factors).reciprocal_() @ free)
            factors = (factors * (self.target + 1) / (counts + 1)) ** self.pull
        odds *= factors
        return odds.div_(odds.sum(1, keepdim=True)), factors.log()
