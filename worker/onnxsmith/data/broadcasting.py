"""Finds which of the axes that share a dimension name may have size 1 while the others do not."""

from collections.abc import Callable, Sequence
from itertools import combinations

from onnxsmith.graph.shape_inference import InputAxis

_MAX_EXHAUSTIVE_AXIS_COUNT = 4
_MAX_SINGLE_AXIS_COUNT = 16

type _AxisSubset = tuple[InputAxis, ...]


def find_broadcast_patterns(
    axes: Sequence[InputAxis], accepts_size_one: Callable[[Sequence[InputAxis]], bool]
) -> dict[InputAxis, int]:
    """Return a bit mask for each axis that can broadcast, as `create_broadcast_symbol` takes it.

    A pattern is a subset of `axes` that the model accepts with size 1 while the rest is larger.
    Bit i is set in the mask of each axis in pattern i.
    """
    broadcastable_axes = [
        axis for axis in axes[:_MAX_SINGLE_AXIS_COUNT] if accepts_size_one([axis])
    ]
    patterns: list[_AxisSubset] = [(axis,) for axis in broadcastable_axes]
    subsets = _list_combinations(axes[:_MAX_EXHAUSTIVE_AXIS_COUNT])
    if len(axes) > _MAX_EXHAUSTIVE_AXIS_COUNT:
        subsets += _list_combinations(broadcastable_axes[:_MAX_EXHAUSTIVE_AXIS_COUNT])
        subsets.append(tuple(broadcastable_axes))
        for excluded_axis in axes[:_MAX_EXHAUSTIVE_AXIS_COUNT]:
            subsets.append(tuple(axis for axis in axes if axis != excluded_axis))
    for subset in dict.fromkeys(subsets):
        if 1 < len(subset) < len(axes) and accepts_size_one(subset):
            patterns.append(subset)
    masks: dict[InputAxis, int] = {}
    for index, pattern in enumerate(patterns):
        for axis in pattern:
            masks[axis] = masks.get(axis, 0) | 1 << index
    return masks


def _list_combinations(axes: Sequence[InputAxis]) -> list[_AxisSubset]:
    """List the subsets of `axes` with at least two elements."""
    return [subset for count in range(2, len(axes) + 1) for subset in combinations(axes, count)]
