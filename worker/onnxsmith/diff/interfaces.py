"""Checks that one model has the inputs and outputs to replace another."""

import onnx
import onnx_ir as ir

from onnxsmith.common.errors import ErrorCode, InputError, format_names
from onnxsmith.model.interface import ModelInput, get_model_inputs
from onnxsmith.model.loading import OVERRIDABLE_INITIALIZERS_IR_VERSION

_SAME_INTERFACE_HINT = "Compare two versions of one model, with the same inputs and outputs."
_STATIC_SHAPE_HINT = "If the second model only fixes dynamic dimensions, set 'shapes' in the spec."


def check_interfaces(first: ir.Model, second: ir.Model) -> None:
    """Raise `InputError` unless `second` accepts every input of `first` and has the same outputs.

    FP16 may replace FP32. Output shapes are checked at run time, since declared ones are often
    wrong.
    """
    _check_inputs(first, second)
    _check_outputs(first, second)


def has_frozen_inputs(first: onnx.ModelProto, second: ir.Model) -> bool:
    """Return whether an overridable initializer of `first` is not an input of `second`."""
    if first.ir_version < OVERRIDABLE_INITIALIZERS_IR_VERSION:
        return False
    first_names = {value_info.name for value_info in first.graph.input}
    removed_names = first_names - {value.name for value in second.graph.inputs}
    return any(tensor.name in removed_names for tensor in first.graph.initializer)


def _check_inputs(first: ir.Model, second: ir.Model) -> None:
    first_inputs = _get_inputs_without_default(first)
    second_inputs = _get_inputs_without_default(second)
    if first_inputs.keys() != second_inputs.keys():
        raise _create_mismatch_error(
            "input names", format_names(first_inputs), format_names(second_inputs)
        )
    for name, first_input in first_inputs.items():
        second_input = second_inputs[name]
        signatures = (first_input.format_signature(), second_input.format_signature())
        has_compatible_dtype = _is_compatible_dtype(first_input.dtype.name, second_input.dtype.name)
        if first_input.container_type != second_input.container_type or not has_compatible_dtype:
            raise _create_mismatch_error(f"types for input '{name}'", *signatures)
        if not _accepts_all_shapes(second_input, first_input):
            raise _create_mismatch_error(
                f"shapes for input '{name}'", *signatures, hint=_STATIC_SHAPE_HINT
            )


def _check_outputs(first: ir.Model, second: ir.Model) -> None:
    first_names = [value.name for value in first.graph.outputs]
    second_names = [value.name for value in second.graph.outputs]
    if first_names != second_names:
        raise _create_mismatch_error(
            "output names", format_names(first_names), format_names(second_names)
        )
    for first_output, second_output in zip(first.graph.outputs, second.graph.outputs, strict=True):
        first_type = first_output.type
        second_type = second_output.type
        if isinstance(first_type, ir.TensorType) and isinstance(second_type, ir.TensorType):
            first_dtype = first_type.dtype.numpy().name
            second_dtype = second_type.dtype.numpy().name
            if not _is_compatible_dtype(first_dtype, second_dtype):
                raise _create_mismatch_error(
                    f"types for output '{first_output.name}'", first_dtype, second_dtype
                )


def _get_inputs_without_default(model: ir.Model) -> dict[str, ModelInput]:
    return {item.name: item for item in get_model_inputs(model) if not item.has_default}


def _accepts_all_shapes(replacement: ModelInput, original: ModelInput) -> bool:
    """Return whether every shape that `original` declares is valid for `replacement`."""
    if original.shape is None or replacement.shape is None:
        return True
    if len(original.shape) != len(replacement.shape):
        return False
    return all(
        not isinstance(replacement_dim, int) or original_dim == replacement_dim
        for original_dim, replacement_dim in zip(original.shape, replacement.shape, strict=True)
    )


def _is_compatible_dtype(first_dtype: str, second_dtype: str) -> bool:
    return first_dtype == second_dtype or (first_dtype, second_dtype) == ("float32", "float16")


def _create_mismatch_error(
    subject: str, first_value: str, second_value: str, *, hint: str = _SAME_INTERFACE_HINT
) -> InputError:
    message = (
        f"The models have different {subject}: "
        f"{first_value} in the first and {second_value} in the second."
    )
    return InputError(ErrorCode.DIFFERENT_INTERFACES, message, hint)
