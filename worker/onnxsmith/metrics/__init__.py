"""Accuracy metrics that compare a model's outputs with the reference outputs."""
