"""Weight-only quantization to INT8 and INT4."""
