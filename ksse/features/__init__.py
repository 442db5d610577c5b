"""From images to features: extraction, the cache, and a data set's splits."""
