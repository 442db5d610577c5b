# Everything stays in the run's directory.
_target_: ksse.runs.loggers.Logger
