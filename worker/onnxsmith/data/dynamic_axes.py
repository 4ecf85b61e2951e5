"""Groups a model's dynamic axes, and proposes sizes for them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxsmith.data.input_semantics import is_cache
from onnxsmith.graph.shape_inference import InputAxis
from onnxsmith.model.interface import ModelInput

_COMMON_SIZES = (32, 64, 16, 224, 256, 512, 128, 48, 8, 3, 1, 640, 1024, 4096, 16000)
_COMMON_IMAGE_SIZE = 224
# The input heights of OCR text recognizers.
_TEXT_LINE_HEIGHTS = (48, 32)
_IMAGE_RANK = 4
_RGB_CHANNEL_COUNT = 3
_RANDOM_CANDIDATE_COUNT = 150
_MAX_RANDOM_SIZE = 4


type AxisSizes = Mapping[InputAxis, int]


class _SizePattern(NamedTuple):
    batch: int
    # Axis 1 of a rank-4 input.
    channels: int
    last_axis: int
    default: int


def group_dynamic_axes(inputs: Sequence[ModelInput]) -> list[list[InputAxis]]:
    """Group the dynamic axes of `inputs` by dimension name. An unnamed axis is its own group."""
    groups: dict[str | InputAxis, list[InputAxis]] = {}
    for model_input in inputs:
        for axis, dim in enumerate(model_input.shape or ()):
            if not isinstance(dim, int):
                input_axis = InputAxis(model_input.name, axis)
                key = dim if dim and dim != "?" else input_axis
                groups.setdefault(key, []).append(input_axis)
    return list(groups.values())


def find_past_length_axes(inputs: Sequence[ModelInput]) -> list[InputAxis]:
    """Return the sequence axes of a decoder's KV cache, except the encoder's, which is fixed."""
    past_axes = []
    for model_input in inputs:
        shape = model_input.shape or ()
        if not is_cache(model_input) or "encoder" in model_input.name or len(shape) <= 2:
            continue
        dynamic_axes = [axis for axis in range(1, len(shape)) if not isinstance(shape[axis], int)]
        if dynamic_axes:
            past_axes.append(InputAxis(model_input.name, dynamic_axes[-1]))
    return past_axes


def find_total_length_axes(inputs: Sequence[ModelInput]) -> list[InputAxis]:
    """Return the mask axes of a decoder whose size is the past length plus the new token count."""
    return [
        InputAxis(mask.name, len(mask.shape) - 1)
        for mask in _select_decoder_inputs(inputs)
        if "mask" in mask.name.lower() and mask.shape and not isinstance(mask.shape[-1], int)
    ]


def iter_candidate_sizes(inputs: Sequence[ModelInput]) -> Iterator[AxisSizes]:
    """Yield sizes for all dynamic axes: the most common ones first, then small random ones."""
    groups = group_dynamic_axes(inputs)
    shapes = {model_input.name: model_input.shape or () for model_input in inputs}
    has_image_input = not find_past_length_axes(inputs) and any(
        len(shape) == _IMAGE_RANK and _RGB_CHANNEL_COUNT in (shape[1], shape[-1])
        for shape in shapes.values()
    )
    for pattern in _iter_size_patterns(has_image_input=has_image_input):
        sizes: dict[InputAxis, int] = {}
        for group in groups:
            input_name, axis = group[0]
            sizes |= dict.fromkeys(group, _select_size(pattern, shapes[input_name], axis))
        yield from _iter_decoder_sizes(inputs, sizes)
        yield sizes
    rng = np.random.default_rng(0)
    for _ in range(_RANDOM_CANDIDATE_COUNT):
        sizes = {}
        for group in groups:
            size = int(rng.integers(1, _MAX_RANDOM_SIZE + 1))
            sizes |= dict.fromkeys(group, size)
        yield sizes


def _iter_size_patterns(*, has_image_input: bool) -> Iterator[_SizePattern]:
    # A typical image size gives more representative latency than the smallest size that runs.
    sizes = (_COMMON_IMAGE_SIZE, *_COMMON_SIZES) if has_image_input else _COMMON_SIZES
    for size in sizes:
        yield _SizePattern(batch=1, channels=size, last_axis=size, default=size)
        yield _SizePattern(batch=1, channels=_RGB_CHANNEL_COUNT, last_axis=size, default=size)
        if has_image_input:
            for height in _TEXT_LINE_HEIGHTS:
                yield _SizePattern(
                    batch=1, channels=_RGB_CHANNEL_COUNT, last_axis=size, default=height
                )
        yield _SizePattern(batch=1, channels=1, last_axis=size, default=1)
        yield _SizePattern(batch=size, channels=size, last_axis=size, default=size)


def _select_size(pattern: _SizePattern, shape: Sequence[int | str | None], axis: int) -> int:
    if (axis == 0 and len(shape) > 1) or "batch" in str(shape[axis]).lower():
        return pattern.batch
    if axis == len(shape) - 1:
        return pattern.last_axis
    if axis == 1 and len(shape) == _IMAGE_RANK:
        return pattern.channels
    return pattern.default


def _select_decoder_inputs(inputs: Sequence[ModelInput]) -> list[ModelInput]:
    """Return the non-scalar inputs that belong to neither the KV cache nor the encoder."""
    return [
        model_input
        for model_input in inputs
        if model_input.shape and not is_cache(model_input) and "encoder" not in model_input.name
    ]


def _iter_decoder_sizes(inputs: Sequence[ModelInput], sizes: AxisSizes) -> Iterator[AxisSizes]:
    """Yield variants of `sizes` in which a decoder's masks cover the past and the new tokens.

    The dimension names do not express this constraint.
    """
    past_axes = find_past_length_axes(inputs)
    if not past_axes:
        return
    token_inputs = [
        model_input
        for model_input in _select_decoder_inputs(inputs)
        if len(model_input.shape or ()) > 1 and "mask" not in model_input.name.lower()
    ]
    token_axes = [InputAxis(model_input.name, 1) for model_input in token_inputs]
    dynamic_token_axes = [axis for axis in token_axes if axis in sizes]
    base_size = sizes[past_axes[0]]
    past_length = base_size // 2 + 1
    token_dim = (token_inputs[0].shape or ())[1] if token_inputs else None
    token_counts = [token_dim] if isinstance(token_dim, int) else [base_size, 1]
    for token_count in token_counts:
        yield {
            **sizes,
            **dict.fromkeys(dynamic_token_axes, token_count),
            **dict.fromkeys(find_total_length_axes(inputs), past_length + token_count),
            **dict.fromkeys(past_axes, past_length),
        }
