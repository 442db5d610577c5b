"""Image sources, splits and the feature store."""
