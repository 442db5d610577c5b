"""The work of `ksse diagnose`."""
