"""Splits arrays that stack several samples along axis 0."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxsmith.common import limits
from onnxsmith.common.errors import ErrorCode, InputError
from onnxsmith.data.coercion import coerce_shape
from onnxsmith.data.readers.raw_sample import LABEL_KEY, LazyArray, RawSample, create_labels_error
from onnxsmith.model.interface import ModelInput

_NON_BATCH_DIM_PATTERN = re.compile("seq|len|time|frame|token|node|edge|point", re.IGNORECASE)


class _Slicing(NamedTuple):
    """How to take one sample from axis 0 of a stack."""

    rows_per_sample: int
    keeps_axis: bool


_INDEX_ONE_ROW = _Slicing(1, keeps_axis=False)


def unstack_samples(
    raw_sample: RawSample,
    inputs: Sequence[ModelInput],
    can_run: Callable[[RawSample], bool],
    *,
    is_stacked: bool | None,
    is_only_source: bool,
) -> Iterator[RawSample]:
    """Yield the samples in `raw_sample`, with their arrays loaded.

    Arrays that match the model's inputs only row by row are a stack. Arrays that also match as one
    batch are a stack only if `is_only_source` is true and `can_run` accepts their first row.

    Args:
        raw_sample: A single sample or a stack.
        inputs: The model's inputs.
        can_run: Returns whether the model runs on a sample.
        is_stacked: The spec's `stacked_samples`, or None to infer it.
        is_only_source: Whether `raw_sample` comes from the dataset's only file.
    """
    inputs_by_name = {
        model_input.name: model_input
        for model_input in inputs
        if model_input.container_type == "tensor" and model_input.name in raw_sample.values
    }
    shapes = {name: _get_shape(raw_sample.values[name]) for name in inputs_by_name}
    prefer_stack = bool(is_stacked) or (is_only_source and raw_sample.may_be_stack)
    slicings: dict[str, _Slicing] = {}
    mismatched_names = []
    batched_names = []
    for name, model_input in inputs_by_name.items():
        if coerce_shape(shapes[name], model_input) is None:
            mismatched_names.append(name)
        if slicing := _find_slicing(shapes[name], model_input, prefer_stack=prefer_stack):
            slicings[name] = slicing
            if prefer_stack and (is_stacked or _has_batch_axis(model_input)):
                batched_names.append(name)
    stacked_names = mismatched_names or batched_names
    if is_stacked is False or not stacked_names or not slicings.keys() >= set(stacked_names):
        yield _load_arrays(raw_sample)
        return

    counts = {name: shapes[name][0] // item.rows_per_sample for name, item in slicings.items()}
    sample_count = counts[stacked_names[0]]
    slicings = {name: item for name, item in slicings.items() if counts[name] == sample_count}
    # An input without a batch axis, such as a sample rate, may be provided once for all samples.
    conflicting_names = [
        name
        for name, model_input in inputs_by_name.items()
        if name not in slicings
        and (name in mismatched_names or _has_dynamic_first_axis(model_input))
    ]
    if mismatched_names or is_stacked:
        if conflicting_names:
            name = conflicting_names[0]
            message = (
                f"'{raw_sample.name}' stacks {sample_count} samples of '{stacked_names[0]}', "
                f"but '{name}' has the shape {list(shapes[name])}."
            )
            raise InputError(ErrorCode.SAMPLE_SHAPE, message, "Stack every input along axis 0.")
    elif (
        conflicting_names
        or sample_count < 2
        or not can_run(_slice_sample(_load_arrays(raw_sample, slicings), slicings, 0))
    ):
        yield _load_arrays(raw_sample)
        return

    limits.SAMPLE_COUNT.check_amount(sample_count, f"'{raw_sample.name}' stacks")
    has_labels = not isinstance(raw_sample.values.get(LABEL_KEY), InputError | None)
    if has_labels and LABEL_KEY not in inputs_by_name:
        try:
            slicings[LABEL_KEY] = _find_label_slicing(raw_sample, slicings, sample_count)
        except InputError as error:
            # Deferred, since an invalid label matters only to a budget that needs labels.
            raw_sample = raw_sample._replace(values=raw_sample.values | {LABEL_KEY: error})
    raw_sample = _load_arrays(raw_sample, slicings)
    for index in range(sample_count):
        yield _slice_sample(raw_sample, slicings, index)


def _get_shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):  # may be ragged, like sentences of different lengths
        element_shape = _get_shape(value[0]) if value else ()
        return (len(value), *element_shape)
    return tuple(getattr(value, "shape", ()))


def _find_slicing(
    shape: tuple[int, ...], model_input: ModelInput, *, prefer_stack: bool
) -> _Slicing | None:
    """Return how an array of `shape` splits into values of `model_input`, if it does."""
    if not shape:
        return None
    if model_input.shape is None:
        return _INDEX_ONE_ROW
    row_shape = shape[1:]
    if len(row_shape) == len(model_input.shape):
        is_unambiguous = prefer_stack or not _has_dynamic_first_axis(model_input) or shape[1] == 1
        if is_unambiguous and coerce_shape(row_shape, model_input) == row_shape:
            return _INDEX_ONE_ROW
        return None
    batch_size = 1
    if model_input.shape and isinstance(model_input.shape[0], int):
        batch_size = model_input.shape[0]
    is_divisible = batch_size > 0 and len(shape) > 1 and shape[0] % batch_size == 0
    if batch_size == 1 or (prefer_stack and is_divisible):
        batch_shape = (batch_size, *row_shape)
        if coerce_shape(batch_shape, model_input) == batch_shape:
            return _Slicing(batch_size, keeps_axis=True)
    return None


def _find_label_slicing(
    stack: RawSample, slicings: Mapping[str, _Slicing], sample_count: int
) -> _Slicing:
    """Return the slicing of labels that are provided per sample or per row of an input."""
    label_shape = _get_shape(stack.values[LABEL_KEY])
    label_count = label_shape[0] if label_shape else 0
    row_counts = {sample_count * slicing.rows_per_sample for slicing in slicings.values()}
    if not sample_count or label_count not in {sample_count, *row_counts}:
        message = f"'{stack.name}' stacks {sample_count} samples but {label_count} labels."
        raise create_labels_error(message, "Provide one label per sample.")
    return _Slicing(label_count // sample_count, keeps_axis=True)


def _has_dynamic_first_axis(model_input: ModelInput) -> bool:
    shape = model_input.shape
    return shape is None or (bool(shape) and not isinstance(shape[0], int))


def _has_batch_axis(model_input: ModelInput) -> bool:
    if not model_input.shape or isinstance(model_input.shape[0], int):
        return False
    dim_name = model_input.shape[0] or ""
    if "batch" in dim_name.lower():
        return True
    return len(model_input.shape) > 1 and not _NON_BATCH_DIM_PATTERN.search(dim_name)


def _load_arrays(raw_sample: RawSample, excluded_keys: Container[str] = ()) -> RawSample:
    arrays = {
        key: value[:]
        for key, value in raw_sample.values.items()
        if isinstance(value, LazyArray) and key not in excluded_keys
    }
    return raw_sample._replace(values=raw_sample.values | arrays)


def _slice_sample(stack: RawSample, slicings: Mapping[str, _Slicing], index: int) -> RawSample:
    values = dict(stack.values)
    for key, slicing in slicings.items():
        start = index * slicing.rows_per_sample
        rows = values[key][start : start + slicing.rows_per_sample]
        if slicing.keeps_axis:
            values[key] = rows
        elif isinstance(rows, np.ndarray):
            values[key] = rows[0, ...]  # the ellipsis yields a 0-D array instead of a scalar
        else:
            values[key] = rows[0]
    return stack._replace(name=f"{stack.name}[{index}]", values=values)
