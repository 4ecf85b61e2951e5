"""Decides whether a tensor's values over the samples can distinguish two models."""

import zlib
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from onnxsmith.metrics.output_slices import get_measurable_mask


class Cause(Enum):
    """Why a tensor is uninformative."""

    EMPTY = "is empty in every sample"
    NON_FINITE = "is NaN or infinite in every sample"
    CONSTANT = "is the same constant in every sample"
    RANDOM = "differs between runs of the original"

    @property
    def description(self) -> str:
        """A predicate that follows the tensor's name."""
        return self.value


class Signature(NamedTuple):
    """Summarizes a tensor in one sample. Tensors that repeat the same values are equal."""

    cause: Cause | None
    checksum: int = 0
    # Whether all elements are one value of at most 0, as in padding, a count of 0 or a False mask.
    is_padding: bool = False


def compute_signature(values: np.ndarray) -> Signature:
    if not values.size:
        return Signature(Cause.EMPTY)
    if values.dtype.kind == "f" and not get_measurable_mask(values).any():
        return Signature(Cause.NON_FINITE)
    if values.dtype.hasobject:
        values = values.astype(str)
    # Without the axes that only repeat, the checksum does not depend on a batch size or length.
    for axis in range(values.ndim):
        slices = np.moveaxis(values, axis, 0)
        if len(slices) > 1 and np.all(slices[0] == slices[-1]) and np.all(slices == slices[0]):
            values = values.take([0], axis)
    if values.size > 1:
        return Signature(None, zlib.crc32(np.ascontiguousarray(values)))
    value = values.item()
    is_padding = not value or (isinstance(value, int | float) and value < 0)
    return Signature(None, zlib.crc32(repr(value or 0).encode()), is_padding)


def find_cause(signatures: Sequence[Signature]) -> Cause | None:
    """Return why a tensor with these per-sample `signatures` is uninformative, or None."""
    causes = {signature.cause for signature in signatures}
    if None not in causes:
        return Cause.NON_FINITE if Cause.NON_FINITE in causes else Cause.EMPTY
    if len(signatures) == 1:  # one sample cannot show variation
        return Cause.CONSTANT if signatures[0].is_padding else None
    distinct = {signature for signature in signatures if signature.cause is None}
    is_constant = len(distinct) == 1 and (len(causes) == 1 or distinct.pop().is_padding)
    return Cause.CONSTANT if is_constant else None


def find_informative_indices(signatures: Sequence[Signature]) -> set[int]:
    """Return the samples in which a tensor has values other than padding or its mode."""
    mode, mode_count = Counter(signatures).most_common(1)[0]
    with_values = {index for index, item in enumerate(signatures) if item.cause is None}
    unpadded = {index for index in with_values if not signatures[index].is_padding}
    atypical = {index for index in unpadded if mode_count == 1 or signatures[index] != mode}
    return atypical or unpadded or with_values
