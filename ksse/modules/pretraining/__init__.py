"""Learn a backbone from pairs of views."""
