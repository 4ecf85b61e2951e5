"""The web dashboard. Pages are rendered from the repositories; scripts write through the API."""
