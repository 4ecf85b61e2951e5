"""Reads, generates and splits the samples that a job calibrates, validates and tests on."""
