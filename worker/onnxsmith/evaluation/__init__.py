"""Measures a model's accuracy and latency against the original's."""
