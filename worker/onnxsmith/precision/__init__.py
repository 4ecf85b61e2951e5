"""Conversion of a model to a lower precision, with one package per family of schemes."""
