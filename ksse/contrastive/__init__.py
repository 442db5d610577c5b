"""Contrastive losses and what goes before them, in plain torch."""

from ksse.contrastive.losses import InfoNCELoss, SpectralContrastiveLoss
from ksse.contrastive.projection import RadiusProjection

__all__ = ["InfoNCELoss", "RadiusProjection", "SpectralContrastiveLoss"]
