"""Lossless graph transformations: rewrite rules and target legalization."""
