"""Generates synthetic inputs that are likely to be valid for a model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxsmith.common import limits
from onnxsmith.data.dynamic_axes import AxisSizes, find_past_length_axes, iter_candidate_sizes
from onnxsmith.data.input_semantics import InputSemantics
from onnxsmith.graph.shape_inference import InputAxis
from onnxsmith.model.interface import ModelInput
from onnxsmith.runtimes.base import Feed

type InputShapes = Mapping[str, tuple[int, ...]]

# Per feed. A model whose static dimensions already need half of this gets a higher limit.
_MAX_ELEMENT_COUNT = 1 << 25
_MAX_CONTROL_INPUT_SIZE = 8
_CONTROL_SHAPE_COUNT = 2
_CONTROL_VARIANT_COUNT = 120
# For an input of unknown rank: the ranks to try, and the shape whose last axes are used.
_CANDIDATE_RANKS = (2, 1, 4, 3, 0)
_UNRANKED_SHAPE = (1, 3, 8, 8)
_SEQUENCE_LENGTH = 2
_DEFAULT_STRINGS = ["alpha", "Beta", "gamma delta", "ε"]
_DEFAULT_INTEGER_KEYS = range(4)
_TRUE_PROBABILITY = 0.7
# Half-open ranges.
_SAFE_FLOAT_RANGE = (0.1, 0.9)
_UINT8_RANGE = (0, 256)
_INTEGER_RANGE = (1, 5)


class SyntheticInputGenerator:
    """Generates feeds from a fixed seed, so that equal call sequences yield equal values."""

    def __init__(
        self, inputs: Sequence[ModelInput], semantics: Mapping[str, InputSemantics]
    ) -> None:
        self.semantics = semantics
        self._inputs = [model_input for model_input in inputs if not model_input.has_default]
        self._past_axes = find_past_length_axes(self._inputs)
        self._rng = np.random.default_rng(0)

    def iter_candidate_feeds(self) -> Iterator[Feed]:
        """Yield feeds that the model may accept, in decreasing likelihood."""
        for shapes in self._iter_candidate_shapes():
            yield self.generate_feed(shapes)
            yield self.generate_feed(shapes, use_safe_values=True)
        for shapes in islice(self._iter_candidate_shapes(), _CONTROL_SHAPE_COUNT):
            yield from self._iter_control_variants(shapes)

    def generate_feed(self, shapes: InputShapes, *, use_safe_values: bool = False) -> Feed:
        """Generate a value for each input in `shapes`.

        With `use_safe_values`, floats are positive, booleans are false and integers are 0 or 1.
        """
        return {
            model_input.name: self._generate_value(
                model_input, shapes, use_safe_values=use_safe_values
            )
            for model_input in self._inputs
            if model_input.name in shapes
        }

    def _iter_candidate_shapes(self) -> Iterator[InputShapes]:
        static_count = 0
        static_bytes = 0
        for model_input in self._inputs:
            element_count = math.prod(
                dim for dim in model_input.shape or () if isinstance(dim, int)
            )
            static_count += element_count
            static_bytes += element_count * model_input.dtype.itemsize
        limits.SAMPLE_SIZE.check_amount(static_bytes, "The model's declared inputs require")
        max_element_count = max(_MAX_ELEMENT_COUNT, 2 * static_count)
        has_unknown_rank = any(model_input.shape is None for model_input in self._inputs)
        ranks = _CANDIDATE_RANKS if has_unknown_rank else (0,)
        yielded_keys = set()
        for sizes in iter_candidate_sizes(self._inputs):
            for rank in ranks:
                shapes = {
                    model_input.name: _resolve_shape(model_input, sizes, rank)
                    for model_input in self._inputs
                }
                key = tuple(shapes.values())
                if key not in yielded_keys and sum(map(math.prod, key)) < max_element_count:
                    yielded_keys.add(key)
                    yield shapes

    def _iter_control_variants(self, shapes: InputShapes) -> Iterator[Feed]:
        """Yield one feed repeatedly, with randomly chosen plausible values for control inputs."""
        feed = self.generate_feed(shapes)
        control_inputs = select_control_inputs(feed)
        if not control_inputs:
            return
        data_shape = max(shapes.values(), key=math.prod, default=()) or (1,)
        for _ in range(_CONTROL_VARIANT_COUNT):
            variant = dict(feed)
            for name, array in control_inputs.items():
                candidates = _list_control_values(array.size, data_shape)
                values = candidates[self._rng.integers(len(candidates))]
                variant[name] = np.reshape(values, array.shape).astype(array.dtype)
            yield variant

    def _generate_value(
        self, model_input: ModelInput, shapes: InputShapes, *, use_safe_values: bool
    ) -> Any:
        def generate_array(shape: tuple[int, ...]) -> np.ndarray:
            values = self._draw_values(model_input, shape, shapes, use_safe_values=use_safe_values)
            initial_dtype = object if model_input.dtype.kind == "O" else None
            with np.errstate(all="ignore"):
                return np.asarray(values, initial_dtype).astype(model_input.dtype)

        if model_input.container_type == "map":
            default_keys = (
                _DEFAULT_STRINGS if model_input.has_string_keys else _DEFAULT_INTEGER_KEYS
            )
            keys = self.semantics[model_input.name].compared_values or default_keys
            return {key: generate_array(()).item() for key in keys}
        if model_input.container_type == "sequence":
            return [generate_array(shapes[model_input.name]) for _ in range(_SEQUENCE_LENGTH)]
        return generate_array(shapes[model_input.name])

    def _draw_values(
        self,
        model_input: ModelInput,
        shape: tuple[int, ...],
        shapes: InputShapes,
        *,
        use_safe_values: bool,
    ) -> Any:
        semantics = self.semantics[model_input.name]
        dtype = model_input.dtype
        if dtype.kind == "O":
            strings = np.array([*map(str, semantics.compared_values), *_DEFAULT_STRINGS], object)
            return self._rng.choice(strings, shape)
        if semantics.is_mask:
            is_false = semantics.is_padding_mask or (use_safe_values and dtype.kind == "b")
            return np.full(shape, not is_false)
        if dtype.kind == "b":
            return self._rng.random(shape) < (0 if use_safe_values else _TRUE_PROBABILITY)
        if dtype.kind == "c" or ir.DataType.from_numpy(dtype).is_floating_point():
            if use_safe_values:
                return self._rng.uniform(*_SAFE_FLOAT_RANGE, shape)
            return self._rng.standard_normal(shape)
        return self._draw_integers(model_input, shape, shapes, use_safe_values=use_safe_values)

    def _draw_integers(
        self,
        model_input: ModelInput,
        shape: tuple[int, ...],
        shapes: InputShapes,
        *,
        use_safe_values: bool,
    ) -> Any:
        semantics = self.semantics[model_input.name]
        name = model_input.name.lower()
        if "position" in name and shape:
            past_lengths = (
                shapes[cache][axis] for cache, axis in self._past_axes if cache in shapes
            )
            past_length = next(past_lengths, 0)
            positions = np.arange(past_length, past_length + shape[-1])
            if semantics.vocabulary_size:
                positions %= semantics.vocabulary_size
            return np.broadcast_to(positions, shape)
        if semantics.vocabulary_size:
            return self._rng.integers(0, semantics.vocabulary_size, shape)
        is_length = "len" in name
        if use_safe_values:
            return np.full(shape, 1 if is_length or not shape else 0)
        constants = [value for value in semantics.compared_values if isinstance(value, int | float)]
        if constants and (len(constants) > 2 or math.prod(shape) == 1):
            return self._rng.choice(np.array(constants), shape)
        if is_length:
            lengths = [input_shape[1] for input_shape in shapes.values() if len(input_shape) > 1]
            return np.full(shape, max(lengths, default=1))
        low, high = _UINT8_RANGE if model_input.dtype == np.uint8 else _INTEGER_RANGE
        return self._rng.integers(low, high, shape)


def select_control_inputs(feed: Feed) -> dict[str, np.ndarray]:
    """Return the inputs that are small enough to be axes, shapes or scales rather than data."""
    return {
        name: value
        for name, value in feed.items()
        if isinstance(value, np.ndarray) and value.dtype.kind in "iuf"
        if value.ndim <= 1 and 0 < value.size <= _MAX_CONTROL_INPUT_SIZE
    }


def get_feed_shapes(feed: Feed) -> InputShapes:
    """Return the shape of each tensor in `feed`, and of the first element of each sequence."""
    return {
        name: np.shape(value[0] if isinstance(value, list) and value else value)
        for name, value in feed.items()
    }


def _list_control_values(length: int, data_shape: tuple[int, ...]) -> list[Sequence[int]]:
    """List vectors of `length` that are often valid as steps, axes, shapes or scales."""
    ones = [1] * length
    constant_vectors = [[value] * length for value in (0, 1, 2, 4, 64)]
    axes = range(length)
    flattening_shape = [-1, *ones[1:]]
    upsampling_scales = [*ones, 2, 2][-length:]
    unchanged_shape = [*ones, *data_shape][-length:]
    return [*constant_vectors, axes, flattening_shape, upsampling_scales, unchanged_shape]


def _resolve_shape(model_input: ModelInput, sizes: AxisSizes, default_rank: int) -> tuple[int, ...]:
    if model_input.shape is None:
        return _UNRANKED_SHAPE[len(_UNRANKED_SHAPE) - default_rank :]
    return tuple(
        dim if isinstance(dim, int) else sizes[InputAxis(model_input.name, axis)]
        for axis, dim in enumerate(model_input.shape)
    )
