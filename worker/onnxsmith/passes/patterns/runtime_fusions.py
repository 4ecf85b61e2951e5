"""Detect decomposed operators that runtimes fuse themselves, as long as the pattern is intact."""

from onnxsmith.passes.patterns.activations import match_gelu
from onnxsmith.passes.patterns.affine import Affine
from onnxsmith.passes.patterns.normalization import match_norm


def is_part_of_runtime_fusion(chain: Affine) -> bool:
    """Return whether `chain` holds the last nodes of a decomposed GELU or normalization."""
    producer = chain.input.producer()
    match = match_gelu(producer) or match_norm(producer)
    return match is not None and match.output is not chain.input
