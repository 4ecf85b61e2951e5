"""A model as a set of named graphs. A single ONNX file is a package of one component."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from onnxsmith.common.errors import ErrorCode, InputError
from onnxsmith.model.interface import fix_shapes
from onnxsmith.model.loading import load_model
from onnxsmith.model.model_file import ModelFile
from onnxsmith.runtimes.base import Session, SessionError
from onnxsmith.runtimes.ort_cpu import CPU_RUNTIME

# The name of the only component of a single-file model.
MAIN_COMPONENT = "model"

_UNKNOWN_OPERATOR = re.compile(
    r"No Op registered for (\S+)|(\S+?)\(-?\d+\) is not a registered function/op"
)

# A session for each component, by the component's name.
type Sessions = Mapping[str, Session]


@dataclass(frozen=True)
class Component:
    file: ModelFile
    model: ir.Model


@dataclass(frozen=True)
class ModelPackage:
    components: Mapping[str, Component]

    @property
    def main(self) -> Component:
        return self.components[MAIN_COMPONENT]


def load_package(
    model_file: ModelFile,
    *,
    freeze_initializers: bool = False,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
) -> tuple[ModelPackage, Sessions]:
    """Validate and load `model_file`, and fix the dimensions in `shapes`.

    Returns:
        The package, and the sessions that validated it, with graph optimizations disabled.

    Raises:
        InputError: ONNX Runtime rejects the model, or `shapes` does not fit it.
    """
    session = _open_unoptimized_session(model_file)
    model = load_model(model_file, freeze_initializers=freeze_initializers)
    fix_shapes(model, shapes or {})
    return ModelPackage({MAIN_COMPONENT: Component(model_file, model)}), {MAIN_COMPONENT: session}


def _open_unoptimized_session(model_file: ModelFile) -> Session:
    # Memory-mapping the weights avoids parsing and copying them.
    with suppress(SessionError):
        return CPU_RUNTIME.create_session(
            model_file.stripped_proto,
            weights_directory=model_file.weight_store.directory,
            optimize=False,
        )
    try:
        return CPU_RUNTIME.create_session(model_file.path, optimize=False)
    except SessionError as error:
        file_name = model_file.path.name
        if match := _UNKNOWN_OPERATOR.search(str(error)):
            op_type = match[1] or match[2]
            raise InputError(
                ErrorCode.UNKNOWN_OPERATOR,
                f"'{file_name}' uses the operator '{op_type}', which ONNX Runtime does not have.",
                "Export the model with standard operators, or with that one as an ONNX function.",
            ) from None
        raise InputError(
            ErrorCode.INVALID_MODEL,
            f"ONNX Runtime cannot load '{file_name}': {error}.",
            "Export the model again, at an opset and IR version that ONNX Runtime supports.",
        ) from None
