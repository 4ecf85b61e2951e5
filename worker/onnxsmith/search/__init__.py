"""Searches for the rewrite rules and the precision plan that serve the objective best."""
