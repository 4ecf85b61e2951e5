"""Coerces a sample's values to the names, types and shapes of the model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxsmith.common.errors import (
    ErrorCode,
    InputError,
    find_closest_name,
    format_names,
    suggest_name,
)
from onnxsmith.data.readers.raw_sample import LABEL_KEY, UNNAMED_KEY
from onnxsmith.model.interface import ModelInput, format_shape
from onnxsmith.runtimes.base import Feed

# The source and destination of the channel axis: HWC to CHW, and CHW to HWC.
_CHANNEL_AXIS_MOVES = ((-1, -3), (-3, -1))
_MAX_VALUE_REPR_LENGTH = 40


def coerce_inputs(
    sample_name: str, values: Mapping[str, Any], inputs: Sequence[ModelInput]
) -> Feed:
    """Convert `values` to a feed for `inputs`. Raise `InputError` if they are incompatible."""
    unused_values = dict(values)
    feed = {}
    for model_input in inputs:
        value = unused_values.pop(model_input.name, None)
        if value is None and model_input.container_type != "tensor":
            value = _pop_elements(unused_values, model_input)
        if value is not None:
            feed[model_input.name] = _coerce_value(sample_name, model_input, value)
    unused_values.pop(LABEL_KEY, None)
    _check_names(sample_name, list(unused_values), feed, inputs)
    return feed


def coerce_shape(shape: tuple[int, ...], model_input: ModelInput) -> tuple[int, ...] | None:
    """Return `shape` as `model_input` accepts it, or None if it is incompatible.

    A batch axis of size 1 may be added, and the shape [1] may become a scalar.
    """
    candidates = [shape, (1, *shape)]
    if shape == (1,):
        candidates.append(())
    for candidate in candidates:
        if accepts_shape(model_input, candidate):
            return candidate
    return None


def accepts_shape(model_input: ModelInput, shape: tuple[int, ...]) -> bool:
    """Return whether `shape` has the declared rank and static dimensions of `model_input`."""
    if model_input.shape is None:
        return True
    if len(shape) != len(model_input.shape):
        return False
    dims = zip(shape, model_input.shape, strict=True)
    return all(actual == expected for actual, expected in dims if isinstance(expected, int))


def _check_names(
    sample_name: str, unknown_keys: list[str], feed: Feed, inputs: Sequence[ModelInput]
) -> None:
    required_names = [model_input.name for model_input in inputs if model_input.is_required]
    missing_names = [name for name in required_names if name not in feed]
    if UNNAMED_KEY in unknown_keys:
        message = (
            f"'{sample_name}' has an unnamed array, "
            f"but the model expects {format_names(required_names)}."
        )
        hint = "Name each array after its input, as in numpy.savez(path, name=array)."
        raise InputError(ErrorCode.SAMPLE_NAME, message, hint)
    if unknown_keys:
        key = str(unknown_keys[0])
        message = f"'{sample_name}' has an array named '{key}', which is not an input of the model."
        unfed_names = [model_input.name for model_input in inputs if model_input.name not in feed]
        if missing_names:
            hint = suggest_name(key, missing_names)
        elif unfed_names or find_closest_name(key, [LABEL_KEY]):
            hint = suggest_name(key, [*unfed_names, LABEL_KEY])
        else:
            hint = "Remove it."
        raise InputError(ErrorCode.SAMPLE_NAME, message, hint)
    if missing_names:
        message = f"'{sample_name}' has no array for the input {format_names(missing_names)}."
        hint = f"Each sample requires {format_names(required_names)}."
        raise InputError(ErrorCode.SAMPLE_NAME, message, hint)


def _pop_elements(values: dict[str, Any], model_input: ModelInput) -> Any:
    """Remove and return a sequence or map `x`, which an .npz stores as `x[0]` or `x[key]`."""
    prefix = f"{model_input.name}["
    if model_input.container_type == "map":
        keys = [key for key in values if key.startswith(prefix) and key.endswith("]")]
        return {key[len(prefix) : -1]: values.pop(key) for key in keys} or None
    elements: list[Any] = []
    while (key := f"{prefix}{len(elements)}]") in values:
        elements.append(values.pop(key))
    return elements or None


def _coerce_value(sample_name: str, model_input: ModelInput, value: Any) -> Any:
    try:
        if model_input.container_type == "sequence":
            return [_coerce_array(sample_name, model_input, element) for element in value]
        if model_input.container_type == "map":
            key_type = str if model_input.has_string_keys else int
            return {
                key_type(key): _coerce_array(sample_name, model_input, element).item()
                for key, element in dict(value).items()
            }
        return _coerce_array(sample_name, model_input, value)
    except TypeError, ValueError, OverflowError:
        message = (
            f"Cannot convert '{model_input.name}' in '{sample_name}' "
            f"to {model_input.format_signature()}."
        )
        hint = "Its rows must have equal lengths. docs/samples.md lists the supported formats."
        raise InputError(ErrorCode.SAMPLE_TYPE, message, hint) from None


def _coerce_array(sample_name: str, model_input: ModelInput, value: Any) -> np.ndarray:
    is_literal = isinstance(value, list | tuple | int | float | str)
    array = _convert_literal(sample_name, model_input, value) if is_literal else np.asarray(value)
    cast_array = _cast_array(array, model_input, is_literal=is_literal)
    if cast_array is None:
        message = _describe_mismatch(sample_name, model_input, array)
        raise InputError(ErrorCode.SAMPLE_TYPE, message, _suggest_dtype_fix(array, model_input))
    shape = coerce_shape(array.shape, model_input)
    if shape is None:
        message = _describe_mismatch(sample_name, model_input, array)
        raise InputError(ErrorCode.SAMPLE_SHAPE, message, _suggest_shape_fix(array, model_input))
    return np.asarray(cast_array.reshape(shape), order="C")


def _describe_mismatch(sample_name: str, model_input: ModelInput, array: np.ndarray) -> str:
    dtype_name = "string" if array.dtype.kind in "SU" else array.dtype.name
    return (
        f"The input '{model_input.name}' in '{sample_name}' is {dtype_name} "
        f"{format_shape(array.shape)}; expected {model_input.format_signature()}."
    )


def _suggest_dtype_fix(array: np.ndarray, model_input: ModelInput) -> str:
    dtype_kinds = {array.dtype.kind, model_input.dtype.kind}
    if len(dtype_kinds) == 1 or dtype_kinds == {"i", "u"}:
        return f"Its values, from {array.min()} to {array.max()}, are out of range for that type."
    return "Preprocess the data as for inference, and save it in the input's type."


def _suggest_shape_fix(array: np.ndarray, model_input: ModelInput) -> str:
    if array.ndim > 2:
        for source, destination in _CHANNEL_AXIS_MOVES:
            shape = np.moveaxis(array, source, destination).shape
            if len(shape) > 3:
                shape = (1, *shape[1:])
            if coerce_shape(shape, model_input):
                return "The channels are on a different axis: transpose the array."
    has_extra_axis = array.ndim == len(model_input.shape or ()) + 1
    if has_extra_axis and accepts_shape(model_input, array.shape[1:]):
        return "If axis 0 indexes samples, set 'stacked_samples' in the spec."
    return "Resize the array. If the spec fixes the input's shape, check 'shapes'."


def _convert_literal(sample_name: str, model_input: ModelInput, value: Any) -> np.ndarray:
    """Convert a scalar or nested lists to an array, without turning numbers into strings."""
    if model_input.dtype.kind == "O":
        return np.array(value, object)
    array = np.asarray(value)
    if array.dtype.kind not in "OU":
        return array
    description = "an out-of-range number"
    for item in np.array(value, object).flat:
        if not isinstance(item, int | float):
            description = "null" if item is None else repr(item)[:_MAX_VALUE_REPR_LENGTH]
            break
    message = (
        f"The input '{model_input.name}' in '{sample_name}' contains {description}; "
        f"expected {model_input.format_signature()}."
    )
    hint = "Write every value as a number, without quotes."
    raise InputError(ErrorCode.SAMPLE_TYPE, message, hint)


def _cast_array(
    array: np.ndarray, model_input: ModelInput, *, is_literal: bool
) -> np.ndarray | None:
    """Cast `array` to the input's dtype, or return None if that would change its meaning.

    `is_literal` is true for Python and JSON numbers, whose type was not chosen by the user.
    """
    dtype = model_input.dtype
    if dtype.kind == "O":
        # ONNX Runtime reads past the end of fixed-width bytes, so strings are fed as objects.
        strings = np.char.decode(array) if array.dtype.kind == "S" else array
        is_text = all(isinstance(item, str) for item in strings.flat)
        return strings.astype(object) if is_text else None
    if array.dtype == dtype:
        return array
    is_float = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
    if not is_float and array.dtype.kind not in "iub":
        return None
    with np.errstate(all="ignore"):
        cast_array = array.astype(dtype)
        if ir.DataType.from_numpy(dtype).is_floating_point():
            # Integers for a float input are usually pixels that were never normalized.
            is_allowed = is_float or is_literal or "mask" in model_input.name.lower()
            finite_mask = np.isfinite(array)
            is_in_range = np.array_equal(np.isfinite(cast_array), finite_mask)
        else:
            is_allowed = is_literal or not is_float
            widened_array = cast_array if dtype.kind == "u" else cast_array.astype(np.int64)
            is_in_range = np.array_equal(widened_array, array)
    return cast_array if is_allowed and is_in_range else None
