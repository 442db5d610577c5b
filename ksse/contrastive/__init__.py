"""Contrastive losses and what goes before them, in plain torch."""
