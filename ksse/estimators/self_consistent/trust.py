"""How far to trust the loop over the linear probe, judged on labels that neither has seen."""

from dataclasses import dataclass
from typing import Self

import torch
from torch.nn.functional import normalize

from ksse.estimators.self_consistent.loop import MARGIN, margins

_SHARES = torch.linspace(0.025, 0.975, 20)
_LOG_GAINS = torch.linspace(-2, 2, 17)
_LOG_GAIN_SPREAD = 0.5
_BOOST = 0.5
_SCORE_FLOOR = -20.0
_OWN_ROW_MARGIN = 3.0  # about how many times surer a probe is of its own rows than of new ones
_ROWS_TO_LEARN_FROM = 2  # unlabelled ones a class; with fewer, the loop is no match for the probe
_FOLLOWING = 0.3  # a share of Bayes' rule, because the counts come from the probe's own guesses


@dataclass(frozen=True)
class Trust:
    """The answer is softmax(gain * (share * loop + (1 - share) * probe_gain * probe))."""

    share: float
    gain: float
    probe_gain: float  # puts the probe's logits on the loop's scale
    unlabelled_ratio: float  # unlabelled rows for each labelled one, where `share` was measured

    @classmethod
    def untested(cls, probe: torch.Tensor) -> Self:
        """One label a class leaves nothing to hold out; `probe` scores those rows themselves."""
        return cls(0.5, 1.0, _OWN_ROW_MARGIN * _probe_gain(probe), 0.0)

    @classmethod
    def measure(
        cls, loop: torch.Tensor, probe: torch.Tensor, labels: torch.Tensor, unlabelled_ratio: float
    ) -> Self:
        """Posterior means, not maxima: a few rows barely move them, and thousands decide."""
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
        favour = self.share * ((1 + unlabelled / labelled) / (1 + self.unlabelled_ratio)) ** _BOOST
        favour *= (unlabelled / (unlabelled + _ROWS_TO_LEARN_FROM * loop.shape[1])) ** 2
        blend = torch.lerp(self.probe_gain * probe, loop, favour / (favour + 1 - self.share))
        return (self.gain * blend).softmax(1, dtype=torch.float64)

    def following_skew(
        self, probabilities: torch.Tensor, probe: torch.Tensor, labels: torch.Tensor, skewed: float
    ) -> torch.Tensor:
        """Favour the classes that the probe finds more often here than the `labels` have them."""
        found = (self.probe_gain * probe).softmax(1).sum(0)
        expected = torch.bincount(labels).to(found) * len(probe) / len(labels)
        prior = ((found + 1) / (expected + 1)) ** (_FOLLOWING * self.gain * skewed)
        return normalize(probabilities * prior, p=1)


def _probe_gain(probe: torch.Tensor) -> float:
    return 0.7 * MARGIN / max(float(margins(probe).mean()), 1e-6)
