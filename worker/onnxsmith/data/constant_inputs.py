"""Finds the inputs that do not vary between samples."""

from collections.abc import Iterable

import numpy as np

from onnxsmith.runtimes.base import Feed


def find_constant_inputs(feeds: Iterable[Feed]) -> set[str]:
    """Return the names of the constant tensor inputs.

    An input is constant if it is zero or empty in every feed, or if it is equal in all feeds while
    another input varies.
    """
    feed_iterator = iter(feeds)
    first_feed = next(feed_iterator, {})
    equal_names = {name for name, value in first_feed.items() if isinstance(value, np.ndarray)}
    zero_names = {name for name in equal_names if _is_zero(first_feed[name])}
    for feed in feed_iterator:
        equal_names = {
            name
            for name in equal_names
            if name in feed and np.array_equal(feed[name], first_feed[name])
        }
        zero_names = {name for name in zero_names if name in feed and _is_zero(feed[name])}
        if not (equal_names or zero_names):
            break
    if len(equal_names) == len(first_feed):
        return zero_names
    return zero_names | equal_names


def _is_zero(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and not array.any()
