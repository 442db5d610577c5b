tol: 1.0e-4
backend: auto # auto, torch, numba or cuda
reuse_beta: false # true keeps the fit's beta for every block, and reports the drift
algorithm: null # the _target_ of a callable to use in place of ksse.solve_channels
