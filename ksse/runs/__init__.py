"""Runs and sweeps: their directories, stages, loggers and reports."""
