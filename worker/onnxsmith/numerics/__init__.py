"""Float formats: range analysis and emulation of their rounding on the CPU."""
