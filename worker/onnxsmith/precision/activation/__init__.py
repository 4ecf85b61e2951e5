"""Static and dynamic quantization of activations and weights, for integer kernels."""
