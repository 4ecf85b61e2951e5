"""Derives perturbed samples: other sizes, padded masks, other flag values and rare branches.

Real samples often share one shape and one code path. A perturbed sample is kept only if the
original model runs on it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from onnxsmith.data.dynamic_axes import (
    AxisSizes,
    find_past_length_axes,
    find_total_length_axes,
    group_dynamic_axes,
)
from onnxsmith.data.resizing import describe_sizes, get_axis_size, resize_feed
from onnxsmith.data.sample import Sample
from onnxsmith.data.synthetic import SyntheticInputGenerator, get_feed_shapes
from onnxsmith.graph.shape_inference import InputAxis
from onnxsmith.model.interface import ModelInput
from onnxsmith.runtimes.base import Feed

_MAX_AXIS_GROUP_COUNT = 8
_MAX_FLAG_VARIANT_COUNT = 6
_MAX_COMPARED_VALUE_COUNT = 4
_MAX_EXTREME_SAMPLE_COUNT = 80
_LONG_AXIS_SIZE = 128
_SIZE_INCREMENT = 3
# Image models often require sizes that are multiples of their total stride.
_IMAGE_STRIDE = 32
# In a batch, a row whose standard deviation is this many times another's hides that one's error.
_MAX_ROW_STD_RATIO = 10
_DEFAULT_OVERRIDE_FACTOR = 0.5


class _Rescaling(NamedTuple):
    factor: float
    offset: float = 0


_MODERATE_RESCALING = _Rescaling(factor=4)
_EXTREME_RESCALINGS = (
    _Rescaling(factor=-1),
    _Rescaling(factor=0),
    _Rescaling(factor=1, offset=10),
    _Rescaling(factor=1, offset=-10),
    _Rescaling(factor=100),
    _Rescaling(factor=1, offset=1000),
    _Rescaling(factor=1, offset=-1000),
)


class SamplePerturber:
    """Collects perturbed variants of `seed_feeds[0]` in `perturbed_samples`.

    Args:
        inputs: The model's inputs.
        seed_feeds: The feed to perturb, followed by feeds that supply data to extend an axis.
        generator: Supplies noise, and values for optional inputs.
        default_values: The initializers of overridable inputs.
        try_sample: Runs the original model on a sample, and returns whether it succeeded.
    """

    def __init__(
        self,
        inputs: Sequence[ModelInput],
        seed_feeds: Sequence[Feed],
        generator: SyntheticInputGenerator,
        default_values: Mapping[str, np.ndarray],
        try_sample: Callable[[Sample], bool],
    ) -> None:
        self.perturbed_samples: list[Sample] = []
        self._inputs = inputs
        self._seed_feeds = seed_feeds
        self._generator = generator
        self._default_values = default_values
        self._try_sample = try_sample
        self._tensor_inputs = [
            model_input
            for model_input in inputs
            if isinstance(self._base_feed.get(model_input.name), np.ndarray)
        ]
        self._all_axis_groups = group_dynamic_axes(self._tensor_inputs)
        # The groups whose size is perturbed.
        self.axis_groups = self._all_axis_groups[:_MAX_AXIS_GROUP_COUNT]
        self._mask_names = [
            model_input.name
            for model_input in self._tensor_inputs
            if generator.semantics[model_input.name].is_mask
        ]
        # Axes that can only change together would otherwise yield each sample twice.
        self._acceptance_by_shapes: dict[tuple[tuple[int, ...], ...], bool] = {}

    @property
    def _base_feed(self) -> Feed:
        return self._seed_feeds[0]

    def perturb_samples(self, *, is_lossy: bool) -> None:
        """Add samples with other sizes, masks, flags and value ranges.

        A lossy result is evaluated only on realistic samples, so with `is_lossy` the batch size is
        perturbed with real data instead of noise.
        """
        original_sizes = [self._get_base_size(group[0]) for group in self.axis_groups]
        self._shrink_seed_feeds()
        unrealistic_samples = self._generate_unrealistic_samples()
        batch_group = None if is_lossy else self._add_as_batch(unrealistic_samples)
        for group, size in zip(self.axis_groups, original_sizes, strict=True):
            if group is not batch_group:
                for candidate_sizes in _list_size_alternatives(size):
                    self._add_first_accepted(self._iter_resized_samples(group, candidate_sizes))
        self._perturb_past_length()
        self._perturb_masks()
        flag_variants = self._generate_flag_variants(self._base_feed)
        for sample in islice(flag_variants, _MAX_FLAG_VARIANT_COUNT):
            self.add_if_accepted(sample)
        if batch_group is None:
            for sample in unrealistic_samples:
                self.add_if_accepted(sample)

    def cover_branches(
        self, branch_labels: set[str], trace_branches: Callable[[Feed], set[str]]
    ) -> set[str]:
        """Add samples that execute `branch_labels`, and return the labels that remain uncovered."""
        uncovered_labels = set(branch_labels)
        for sample in self.perturbed_samples:
            if not uncovered_labels:
                break
            uncovered_labels -= trace_branches(sample.load_inputs())
        for sample in islice(self._generate_extreme_samples(), _MAX_EXTREME_SAMPLE_COUNT):
            if not uncovered_labels:
                break
            covered_labels = uncovered_labels & trace_branches(sample.load_inputs())
            if covered_labels and self.add_if_accepted(sample):
                uncovered_labels -= covered_labels
        return uncovered_labels

    def add_if_accepted(self, sample: Sample) -> bool:
        """Add `sample` if the original model runs on it, and return whether it does."""
        is_accepted = self._try_sample(sample)
        if is_accepted:
            self.perturbed_samples.append(sample)
        return is_accepted

    def _add_first_accepted(self, resized_samples: Iterable[Sample]) -> bool:
        """Stop at the first accepted sample. Shapes that were tried before are not run again."""
        for sample in resized_samples:
            values = sample.load_inputs().values()
            shapes = tuple(value.shape for value in values if isinstance(value, np.ndarray))
            if shapes not in self._acceptance_by_shapes:
                self._acceptance_by_shapes[shapes] = self.add_if_accepted(sample)
            if self._acceptance_by_shapes[shapes]:
                return True
        return False

    def _get_base_size(self, input_axis: InputAxis) -> int:
        return get_axis_size(self._base_feed, input_axis)

    def _create_resized_sample(self, sizes: AxisSizes) -> Sample:
        return Sample.from_feed(describe_sizes(sizes), resize_feed(self._seed_feeds, sizes))

    def _shrink_seed_feeds(self) -> None:
        """Halve each long axis, so that the remaining perturbations run faster."""
        for group in self.axis_groups:
            size = self._get_base_size(group[0])
            if size < _LONG_AXIS_SIZE:
                continue
            sizes = dict.fromkeys(group, _halve_size(size))
            if self._add_first_accepted([self._create_resized_sample(sizes)]):
                self._seed_feeds = [
                    resize_feed([feed], sizes)
                    for feed in self._seed_feeds
                    if all(axis.input_name in feed for axis in group)
                ]

    def _generate_unrealistic_samples(self) -> list[Sample]:
        noise_feed = self._generator.generate_feed(get_feed_shapes(self._base_feed))
        samples = [Sample.from_feed("noise", noise_feed, is_realistic=False)]
        if any(model_input.dtype.kind == "f" for model_input in self._inputs):
            samples.append(self._create_rescaled_sample(_MODERATE_RESCALING))
        return samples

    def _add_as_batch(self, samples: Sequence[Sample]) -> list[InputAxis] | None:
        """Add `samples` as one batch, and return the batch axis group if that succeeds.

        The batch also perturbs the batch size, which halves the inference count for most models.
        """
        feeds = [sample.load_inputs() for sample in samples]
        first_axes = {InputAxis(name, 0) for name in self._base_feed}
        batch_group = next((group for group in self.axis_groups if set(group) == first_axes), None)
        if batch_group is None or self._mask_names or len(feeds) < 2:
            return None
        if feeds[0].keys() != self._base_feed.keys():
            return None
        for name, array in self._base_feed.items():
            if array.dtype.kind != "f" or len(array) != 1 or not array.size:
                return None
            deviations = [float(feed[name].std(dtype=float)) for feed in feeds]
            if not max(deviations) < _MAX_ROW_STD_RATIO * min(deviations):  # also true for NaN
                return None
        batch_name = "a batch of " + " and ".join(sample.name for sample in samples)
        batch_feed = resize_feed(feeds, dict.fromkeys(batch_group, len(feeds)))
        batch = Sample.from_feed(batch_name, batch_feed, is_realistic=False)
        return batch_group if self.add_if_accepted(batch) else None

    def _perturb_past_length(self) -> None:
        """Add a sample with a longer KV cache, and one with the empty cache of the first step."""
        past_axes = find_past_length_axes(self._tensor_inputs)
        past_length = self._get_base_size(past_axes[0]) if past_axes else 0
        if not past_length:
            return
        # A decoder's mask grows with its cache, even if its axis has the tokens' dimension name.
        cache_and_mask_axes = [*past_axes, *find_total_length_axes(self._tensor_inputs)]
        longer_past = past_length + _SIZE_INCREMENT
        self._add_first_accepted(self._iter_resized_samples(cache_and_mask_axes, [longer_past]))
        for axes in (cache_and_mask_axes, past_axes):
            if self._add_first_accepted(self._iter_resized_samples(axes, [0], min_size=0)):
                break

    def _perturb_masks(self) -> None:
        """Add the base feed and the first perturbed feed with padding in their masks."""
        feeds = [self._base_feed, *(sample.load_inputs() for sample in self.perturbed_samples[:1])]
        for feed in feeds:
            padded_masks = {
                name: _pad_mask(
                    feed[name], is_padding_mask=self._generator.semantics[name].is_padding_mask
                )
                for name in self._mask_names
                if feed[name].ndim > 1
            }
            if padded_masks:
                self.add_if_accepted(Sample.from_feed("padded masks", {**feed, **padded_masks}))

    def _iter_resized_samples(
        self, group: list[InputAxis], candidate_sizes: Sequence[int], min_size: int = 1
    ) -> Iterator[Sample]:
        """Yield the base feed with `group` at each of `candidate_sizes`.

        The model may constrain other axes to change by the same amount, so `group` is resized
        alone, then with the axes of equal size, then with each other group, then with both.
        """
        base_size = self._get_base_size(group[0])
        disjoint_groups = [axes for axes in self._all_axis_groups if axes[0] not in group]
        equal_axes = [
            axis
            for axes in disjoint_groups
            if self._get_base_size(axes[0]) == base_size
            for axis in axes
        ]
        partner_groups = [axes for axes in self.axis_groups if axes in disjoint_groups]
        combined_groups = [
            equal_axes + axes for axes in partner_groups if axes[0] not in equal_axes
        ]
        couplings = [[], equal_axes, *partner_groups, *combined_groups]
        for coupled_axes in dict.fromkeys(map(tuple, couplings)):
            for size in candidate_sizes:
                delta = size - base_size
                sizes = {
                    axis: self._get_base_size(axis) + delta for axis in (*group, *coupled_axes)
                }
                if min(sizes.values()) >= min_size:
                    yield self._create_resized_sample(sizes)

    def _generate_flag_variants(self, feed: Feed) -> Iterator[Sample]:
        """Yield `feed` with defaults overridden, an optional input toggled, or a flag changed."""
        if self._default_values:
            overrides = {
                name: _DEFAULT_OVERRIDE_FACTOR * array
                for name, array in self._default_values.items()
            }
            yield Sample.from_feed("defaults overridden", {**feed, **overrides}, is_realistic=False)
        for model_input in self._inputs:
            name = model_input.name
            value = feed.get(name)
            if not model_input.is_required and value is not None:
                reduced_feed = {key: item for key, item in feed.items() if key != name}
                yield Sample.from_feed(f"without {name}", reduced_feed)
            elif not model_input.is_required and not model_input.has_default:
                shape = tuple(dim if isinstance(dim, int) else 1 for dim in model_input.shape or ())
                extended_feed = {**feed, **self._generator.generate_feed({name: shape})}
                yield Sample.from_feed(f"with {name}", extended_feed, is_realistic=False)
            if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "iub":
                for flag in self._list_flag_alternatives(name, value):
                    yield Sample.from_feed(f"{name} = {flag.item()}", {**feed, name: flag})

    def _list_flag_alternatives(self, name: str, flag: np.ndarray) -> list[np.ndarray]:
        """List other values for `flag`: half of it, and those at or next to a compared constant."""
        if flag.dtype.kind == "b":
            return [np.asarray(~flag)]
        compared_values = self._generator.semantics[name].compared_values[
            :_MAX_COMPARED_VALUE_COUNT
        ]
        thresholds = [int(value) for value in compared_values if isinstance(value, int)]
        current_value = int(flag.item())
        candidates = [current_value // 2 or 2]
        candidates += [threshold + delta for delta in (0, 1, -1) for threshold in thresholds]
        dtype_range = np.iinfo(flag.dtype)
        return [
            np.full_like(flag, value)
            for value in dict.fromkeys(candidates)
            if value != current_value and dtype_range.min <= value <= dtype_range.max
        ]

    def _create_rescaled_sample(self, rescaling: _Rescaling) -> Sample:
        factor, offset = rescaling
        feed = dict(self._base_feed)
        for name, value in self._base_feed.items():
            is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
            if is_float and name not in self._mask_names:
                feed[name] = np.asarray(factor * value + offset, value.dtype)
        return Sample.from_feed(f"values * {factor} + {offset}", feed, is_realistic=False)

    def _generate_extreme_samples(self) -> Iterator[Sample]:
        """Yield samples that may execute a branch that real samples do not."""
        for rescaling in _EXTREME_RESCALINGS:
            yield self._create_rescaled_sample(rescaling)
        yield from self._generate_flag_variants(self._base_feed)
        for group in self.axis_groups:
            size = self._get_base_size(group[0])
            for resized_sample in self._iter_resized_samples(group, [size // 2, 2 * size]):
                yield resized_sample
                for variant in self._generate_flag_variants(resized_sample.load_inputs()):
                    name = f"{variant.name}, {resized_sample.name}"
                    yield Sample.from_feed(name, variant.load_inputs())


def _list_size_alternatives(size: int) -> list[list[int]]:
    """List larger sizes, smaller sizes, and 1. The first accepted size of each list is used."""
    if size <= 1:
        return [[2, 3]]
    larger_sizes = [size + _SIZE_INCREMENT, size + _IMAGE_STRIDE, 2 * size]
    smaller_sizes = [_halve_size(size), size - _IMAGE_STRIDE, size - 1]
    return [larger_sizes, [candidate for candidate in smaller_sizes if candidate > 1], [1]]


def _halve_size(size: int) -> int:
    half_size = size // 2
    if size >= _LONG_AXIS_SIZE:
        return half_size // _IMAGE_STRIDE * _IMAGE_STRIDE
    return half_size


def _pad_mask(mask: np.ndarray, *, is_padding_mask: bool) -> np.ndarray:
    """Mark the end of each row as padding, as in a batch of sentences of different lengths."""
    length = mask.shape[-1]
    # Successive rows keep 2/5, 3/5 and 4/5 of their positions.
    fifths = np.arange(len(mask)) % 3 + 2
    row_lengths = np.maximum(1, length * fifths // 5)
    trailing_ones = [1] * (mask.ndim - 1)
    is_token = np.arange(length) < row_lengths.reshape(-1, *trailing_ones)
    padding = np.full_like(mask, is_padding_mask)
    return np.where(is_token, mask, padding)
