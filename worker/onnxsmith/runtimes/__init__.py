"""Inference runtimes. No other package imports ONNX Runtime."""
