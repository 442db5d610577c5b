"""Every channel's lowest eigenvector at its critical temperature."""

from ksse.solver.channels import ChannelSolution, lowest_eigenvalue, solve_channels
from ksse.solver.critical import CriticalPoint, critical_point
from ksse.solver.driver import Status
from ksse.solver.inductive import extend_embedding

__all__ = [
    "ChannelSolution",
    "CriticalPoint",
    "Status",
    "critical_point",
    "extend_embedding",
    "lowest_eigenvalue",
    "solve_channels",
]
