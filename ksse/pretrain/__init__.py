"""The stages of `ksse pretrain`."""
