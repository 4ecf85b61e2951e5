"""Settings, errors, logging, signals and periodic tasks."""
