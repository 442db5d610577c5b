"""Kohn-Sham Spectral Embedding.

Public names load on first use, so that `ksse --help` does not wait for torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_PUBLIC_NAMES = {
    "ksse.affinity": ["Affinity", "GaussianAffinity", "PaperAffinity"],
    "ksse.contrastive.losses": ["SpectralContrastiveLoss"],
    "ksse.errors": ["BackendError", "ConvergenceError", "InputError", "KSSEError"],
    "ksse.estimators.linear.adamw": ["AdamWRecipe"],
    "ksse.estimators.base": ["restore_estimator"],
    "ksse.estimators.baselines": ["LinearProbe", "WeightedKNN"],
    "ksse.estimators.classifier": ["KSSEClassifier"],
    "ksse.estimators.embedding.transformer": ["KSSEEmbedding"],
    "ksse.estimators.self_consistent": ["SelfConsistentClassifier"],
    "ksse.features.api": ["extract_features"],
    "ksse.report.results": ["load_results"],
    "ksse.graph": ["Graph", "QCGraph", "qc_graph", "read_qc", "write_qc"],
    "ksse.audit.design": ["AuditGrid"],
    "ksse.runs.loggers": ["Logger"],
    "ksse.runs.wandb_logger": ["WandbLogger"],
    "ksse.runs.model": ["load_model"],
    "ksse.solver": ["ChannelSolution", "Status", "critical_point", "solve_channels"],
}
_HOME = {name: module for module, names in _PUBLIC_NAMES.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'ksse' has no attribute {name!r}")
    return getattr(import_module(_HOME[name]), name)


def __dir__() -> list[str]:
    return __all__
