"""The paper's FFT shortcut, kept so that it can be measured."""

from ksse.solver.fft.solver import FFTSolver

__all__ = ["FFTSolver"]
