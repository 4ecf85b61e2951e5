"""The spec, the report and the registry. Importing them loads no runtime."""
