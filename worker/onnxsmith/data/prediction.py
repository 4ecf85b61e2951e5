"""One representation for every type of output: tensors, sequences, maps and absent optionals."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

# The value of `np.dtype.isbuiltin` for the types that ml_dtypes adds, such as bfloat16.
_USER_DEFINED_DTYPE = 2


class Output(NamedTuple):
    # The shape, keys or sequence structure. Values are compared only if the layouts are equal.
    layout: str
    values: np.ndarray

    @property
    def is_float(self) -> bool:
        return self.values.dtype.kind == "f"


# A model's outputs for one sample, in graph order.
type Prediction = list[Output]


def convert_output(raw_output: Any) -> Output:
    """Convert one output of `Session.run_inference`."""
    if isinstance(raw_output, np.ndarray):
        return Output(str(list(raw_output.shape)), _convert_to_builtin_dtype(raw_output))
    if isinstance(raw_output, dict):
        return Output(f"keys {list(raw_output)}", np.array(list(raw_output.values())))
    if not raw_output:
        return Output(str(raw_output), np.empty(0, np.float32))
    layouts, arrays = zip(*map(convert_output, raw_output), strict=True)
    has_equal_layouts = len(set(layouts)) == 1
    values = np.stack(arrays) if has_equal_layouts else np.concatenate(arrays, axis=None)
    return Output(f"a sequence of {', '.join(layouts)}", values)


def _convert_to_builtin_dtype(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype.isbuiltin != _USER_DEFINED_DTYPE:
        return array
    is_float = ir.DataType.from_numpy(array.dtype).is_floating_point()
    return array.astype(np.float32 if is_float else np.int8)
