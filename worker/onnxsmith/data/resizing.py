"""Crops or extends the axes of a feed."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from onnxsmith.data.dynamic_axes import AxisSizes
from onnxsmith.graph.shape_inference import InputAxis
from onnxsmith.runtimes.base import Feed

_MAX_DESCRIBED_AXIS_COUNT = 3


def get_axis_size(feed: Feed, input_axis: InputAxis) -> int:
    return int(feed[input_axis.input_name].shape[input_axis.axis])


def describe_sizes(sizes: AxisSizes) -> str:
    """Format the first entries of `sizes` as a sample name."""
    items = islice(sizes.items(), _MAX_DESCRIBED_AXIS_COUNT)
    return ", ".join(f"axis {axis} of {name} = {size}" for (name, axis), size in items)


def resize_feed(feeds: Sequence[Feed], sizes: AxisSizes) -> Feed:
    """Return `feeds[0]` cropped or extended to `sizes`.

    An axis is extended with data from the other `feeds`, and then with rolled copies, since
    identical rows would hide a rewrite that confuses them.
    """
    resized_feed = dict(feeds[0])
    for (name, axis), size in sizes.items():
        array = resized_feed[name]
        sources = cycle([feed[name] for feed in (*feeds[1:], feeds[0]) if name in feed])
        chunks = [array]
        total_size = array.shape[axis]
        while total_size < size:
            source = next(sources)
            if len(chunks) >= len(feeds):
                source = np.roll(source, len(chunks), axis=-1)
            chunk_size = source.shape[axis] or 1
            chunk_shape = (*array.shape[:axis], chunk_size, *array.shape[axis + 1 :])
            chunks.append(_tile_to_shape(source, chunk_shape))
            total_size += chunk_size
        extended_array = np.concatenate(chunks, axis)
        resized_feed[name] = extended_array.take(np.arange(size), axis)
    return resized_feed


def _tile_to_shape(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Crop or cyclically repeat each axis of `array`. An empty array yields zeros."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    indices = [
        np.arange(new_size) % old_size
        for new_size, old_size in zip(shape, array.shape, strict=True)
    ]
    return np.asarray(array[np.ix_(*indices)])
