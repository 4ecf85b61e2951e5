"""Queries, editing and shape inference on onnx-ir graphs."""
