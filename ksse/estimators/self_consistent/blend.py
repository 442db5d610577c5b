"""The blend of the loop and the linear probe, weighted on labels that neither has seen."""

from dataclasses import dataclass
from typing import Self

import torch

from ksse.estimators.self_consistent.loop import MARGIN, margins

_SHARES = torch.linspace(0.025, 0.975, 20)
_LOG_GAINS = torch.linspace(-2, 2, 17)
_LOG_GAIN_SPREAD = 0.5
_UNLABELLED_POWER = 0.5  # the loop's odds grow as this power of the number of rows
_SCORE_FLOOR = -20.0
_OWN_ROW_MARGIN = 3.0  # a probe's margins are about this many times larger on its training rows
_ROWS_TO_LEARN_FROM = 2  # unlabelled rows per class; with fewer, the probe beats the loop
_PRIOR_POWER = 0.3  # Bayes' rule would have 1, but the counts come from the probe's predictions


@dataclass(frozen=True)
class Blend:
    """The answer is softmax(gain * (share * loop + (1 - share) * probe_gain * probe))."""

    share: float
    gain: float
    probe_gain: float  # puts the probe's logits on the loop's scale
    unlabelled_ratio: float  # unlabelled rows for each labelled one, where `share` was measured

    @classmethod
    def untested(cls, probe: torch.Tensor) -> Self:
        """For one label per class, when none can be held out. `probe` scores the training rows."""
        return cls(0.5, 1.0, _OWN_ROW_MARGIN * _probe_gain(probe), 0.0)

    @classmethod
    def measure(
        cls, loop: torch.Tensor, probe: torch.Tensor, labels: torch.Tensor, unlabelled_ratio: float
    ) -> Self:
        """Takes posterior means, because maxima would overfit a few held-out rows."""
        probe_gain = _probe_gain(probe)
        loop, probe, gains = loop.float(), probe_gain * probe.float(), _LOG_GAINS.exp()
        evidence = -0.5 * (_LOG_GAINS / _LOG_GAIN_SPREAD).square().repeat(len(_SHARES), 1)
        for row, share in zip(evidence, _SHARES.tolist(), strict=True):
            scores = torch.lerp(probe, loop, share)
            scores = (scores - scores.amax(1, keepdim=True)).clamp_(min=_SCORE_FLOOR)
            row += gains * scores.gather(1, labels[:, None]).sum()
            row -= torch.stack(
                [(g * scores).clamp_(min=-40).exp_().sum(1).log_().sum() for g in gains]
            )
        posterior = evidence.flatten().softmax(0).view_as(evidence)
        share, log_gain = posterior.sum(1) @ _SHARES, posterior.sum(0) @ _LOG_GAINS
        return cls(float(share), float(log_gain.exp()), probe_gain, unlabelled_ratio)

    def probabilities(
        self, loop: torch.Tensor, probe: torch.Tensor, labelled: int, unlabelled: int
    ) -> torch.Tensor:
        """From both scores (Q, K), given the graph's numbers of nodes.

        Only the loop learns from unlabelled rows, so its odds grow with their number.
        """
        odds = (
            self.share
            * ((1 + unlabelled / labelled) / (1 + self.unlabelled_ratio)) ** _UNLABELLED_POWER
        )
        odds *= (unlabelled / (unlabelled + _ROWS_TO_LEARN_FROM * loop.shape[1])) ** 2
        blend = torch.lerp(self.probe_gain * probe, loop, odds / (odds + 1 - self.share))
        return blend.mul_(self.gain).softmax(1, dtype=torch.float64)

    def with_estimated_prior(
        self, probabilities: torch.Tensor, probe: torch.Tensor, labels: torch.Tensor, skewed: float
    ) -> torch.Tensor:
        """Favour, in place, the classes that the probe finds more often than `labels` have them."""
        found = (self.probe_gain * probe).softmax(1).sum(0)
        expected = torch.bincount(labels).to(found) * len(probe) / len(labels)
        prior = ((found + 1) / (expected + 1)) ** (_PRIOR_POWER * self.gain * skewed)
        return probabilities.mul_(prior).div_(probabilities.sum(1, keepdim=True))


def _probe_gain(probe: torch.Tensor) -> float:
    return 0.7 * MARGIN / max(float(margins(probe).mean()), 1e-6)
