"""Finds input axes that share a dimension name but need not have equal sizes.

Exporters often reuse one name for unrelated axes. Shape inference must not treat those as equal.
"""

from collections.abc import Callable, Sequence
from functools import partial

from onnxsmith.data.broadcasting import find_broadcast_patterns
from onnxsmith.data.dynamic_axes import AxisSizes, group_dynamic_axes
from onnxsmith.data.perturbation import SamplePerturber
from onnxsmith.data.resizing import describe_sizes, get_axis_size, resize_feed
from onnxsmith.data.sample import Sample
from onnxsmith.graph.shape_inference import InputAxis
from onnxsmith.model.interface import ModelInput
from onnxsmith.runtimes.base import Feed

# Per group: how many single axes, and how many prefixes of the group, are resized on their own.
_MAX_SINGLE_AXIS_COUNT = 6
_MAX_PREFIX_COUNT = 4


class AxisIndependenceAnalysis:
    """Runs the original model with some axes of a group resized and the others unchanged."""

    def __init__(
        self,
        inputs: Sequence[ModelInput],
        perturber: SamplePerturber,
        try_sample: Callable[[Sample], bool],
    ) -> None:
        # The accepted samples in which an axis has size 1 and others of its group do not.
        self.broadcast_samples: list[Sample] = []
        self._inputs = inputs
        self._perturber = perturber
        self._try_sample = try_sample

    def find_independent_axes(self, samples: Sequence[Sample]) -> dict[InputAxis, int | None]:
        """Map each independent axis to None, and each broadcastable axis to its pattern mask.

        A group that cannot be tested counts as independent. The samples that prove independence
        are added to the perturber.
        """
        independent_axes: set[InputAxis] = set()
        groups = []
        for group in group_dynamic_axes(self._inputs):
            if len(group) == 1:
                continue
            if group in self._perturber.axis_groups:
                groups.append(group)
            else:
                independent_axes.update(group)
        if not groups:
            return dict.fromkeys(independent_axes)

        # By group index: the first feed in which no axis has size 1, which would broadcast.
        base_feeds: dict[int, Feed] = {}
        for sample in [*samples, *self._perturber.perturbed_samples]:
            feed = sample.load_inputs()
            for index, group in enumerate(groups):
                sizes = [get_axis_size(feed, axis) for axis in group if axis.input_name in feed]
                if len(set(sizes)) > 1:
                    independent_axes.update(group)
                if min(sizes) > 1 and len(sizes) == len(group):
                    base_feeds.setdefault(index, feed)
        for index, group in enumerate(groups):
            if index in base_feeds:
                self._test_group(group, base_feeds[index], independent_axes)
            else:
                independent_axes.update(group)

        pattern_masks: dict[InputAxis, int | None] = dict.fromkeys(independent_axes)
        for index, feed in base_feeds.items():
            coupled_axes = [axis for axis in groups[index] if axis not in independent_axes]
            if len(coupled_axes) > 1:
                accepts_size_one = partial(self._try_size_one, feed)
                pattern_masks |= find_broadcast_patterns(coupled_axes, accepts_size_one)
        return pattern_masks

    def _test_group(
        self, group: list[InputAxis], feed: Feed, independent_axes: set[InputAxis]
    ) -> None:
        """Double subsets of `group`, and add the axes proven independent to `independent_axes`."""
        single_axes = [[axis] for axis in group[:_MAX_SINGLE_AXIS_COUNT]]
        prefixes = [group[:length] for length in range(2, len(group) - 1)]
        for subset in single_axes + prefixes[:_MAX_PREFIX_COUNT]:
            if independent_axes.issuperset(subset):
                continue
            sizes = {axis: 2 * get_axis_size(feed, axis) for axis in subset}
            if self._perturber.add_if_accepted(_create_partially_resized_sample(feed, sizes)):
                independent_axes.update(subset if len(subset) == 1 else group)

    def _try_size_one(self, feed: Feed, axes: Sequence[InputAxis]) -> bool:
        sample = _create_partially_resized_sample(feed, dict.fromkeys(axes, 1))
        is_accepted = self._try_sample(sample)
        if is_accepted:
            self.broadcast_samples.append(sample)
        return is_accepted


def _create_partially_resized_sample(feed: Feed, sizes: AxisSizes) -> Sample:
    name = f"{describe_sizes(sizes)} alone"
    return Sample.from_feed(name, resize_feed([feed], sizes), is_realistic=False)
