"""The web server and the supervisor of its worker processes."""
