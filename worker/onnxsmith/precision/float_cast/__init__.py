"""Conversion of weights and arithmetic to FP16."""
