"""Calibration, rounding and smoothing algorithms that the quantization schemes share."""
