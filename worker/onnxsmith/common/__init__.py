"""Errors, input limits, archives and progress reporting."""
