# Everything stays in the run's directory.
_target_: ksse.Logger
