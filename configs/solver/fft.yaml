# The paper's Algorithm 4. It is not exact on real features; results.json gives its true residual.
defaults:
  - exact
  - _self_

algorithm:
  _target_: ksse.solver.fft.FFTSolver
k_mode: 5
