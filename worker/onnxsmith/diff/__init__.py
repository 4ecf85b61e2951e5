"""Structural and numerical comparison of two models that share no change log."""
