"""How far to trust the loop over the linear probe, judged on labels that neither has seen."""

from dataclasses import dataclass
from typing import Self

import torch

from ksse.estimators.self_consistent.loop import MARGIN, margins

_SHARES = torch.linspace(0.025, 0.975, 20)
_LOG_GAINS = torch.linspace(-2, 2, 17)
_LOG_GAIN_SPREAD = 0.5
_BOOST = 0.5
_SCORE_FLOOR = -20.0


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
        return cls(0.5, 1.0, _probe_gain(probe), 0.0)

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

    def share_with(self, unlabelled_ratio: float) -> float:
        """Only the loop learns from unlabelled rows, so its odds grow with their number."""
        favour = self.share * ((1 + unlabelled_ratio) / (1 + self.unlabelled_ratio)) ** _BOOST
        return favour / (favour + 1 - self.share)

    def probabilities(self, loop: torch.Tensor, probe: torch.Tensor, share: float) -> torch.Tensor:
        blend = torch.lerp(self.probe_gain * probe, loop, share)
        return (self.gain * blend).softmax(1, dtype=torch.float64)


def _probe_gain(probe: torch.Tensor) -> float:
    return 0.7 * MARGIN / max(float(margins(probe).mean()), 1e-6)
