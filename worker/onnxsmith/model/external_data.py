"""Validation and import of the external data files that a user's model references."""

from pathlib import Path

import onnx

from onnxsmith.common import archives
from onnxsmith.common.errors import ErrorCode, InputError
from onnxsmith.model import protos, weight_store
from onnxsmith.model.weight_store import MIN_STORED_BYTES, ExternalData, WeightStore


def create_invalid_model_error(model_path: Path, cause: str) -> InputError:
    message = f"'{model_path.name}' is not a valid model: {cause}."
    return InputError(ErrorCode.INVALID_MODEL, message, "Export the model again.")


def parse_external_data(tensor: onnx.TensorProto, model_path: Path) -> ExternalData:
    """Return the data location that `tensor` declares. Raises `InputError` if it is malformed."""
    try:
        external_data = weight_store.get_external_data(tensor)
    except ValueError, TypeError:
        cause = f"tensor '{tensor.name}' has an invalid data type or offset"
        raise create_invalid_model_error(model_path, cause) from None
    if not isinstance(external_data.location, str):  # protobuf returns invalid UTF-8 as bytes
        cause = f"the external data location of tensor '{tensor.name}' is not UTF-8"
        raise create_invalid_model_error(model_path, cause)
    offset, length = external_data.byte_range
    if offset < 0 or length < 0:
        cause = f"tensor '{tensor.name}' has a negative size ({length}) or offset ({offset})"
        raise create_invalid_model_error(model_path, cause)
    return external_data


def import_external_data(
    proto: onnx.ModelProto, model_path: Path, store: WeightStore
) -> list[Path]:
    """Copy large external weights into `store`, and embed all other external tensors in `proto`.

    Returns the external data files in order of first use.
    """
    # The references keep the protobuf wrappers alive, so that their ids remain valid.
    weights = {id(tensor): tensor for tensor in protos.iter_weights(proto)}
    data_paths: dict[Path, None] = {}
    for tensor in filter(weight_store.is_external, protos.iter_tensors(proto)):
        location, byte_range = parse_external_data(tensor, model_path)
        data_path = resolve_data_path(model_path, location)
        file_bytes = data_path.stat().st_size
        required_bytes = byte_range.offset + byte_range.length
        if file_bytes < required_bytes:
            message = (
                f"The external data file '{location}' has {file_bytes:,} bytes; "
                f"tensor '{tensor.name}' requires at least {required_bytes:,}."
            )
            hint = "It is truncated or from another export. Provide both files of one export."
            raise InputError(ErrorCode.TRUNCATED_WEIGHTS, message, hint)
        with data_path.open("rb") as file:
            if byte_range.length >= MIN_STORED_BYTES and id(tensor) in weights:
                store.import_data(tensor, file, byte_range)
            else:
                weight_store.embed_data(tensor, file, byte_range)
        data_paths[data_path] = None
    return list(data_paths)


def resolve_data_path(model_path: Path, location: str) -> Path:
    """Return the file at `location`, which must exist inside the model's directory."""
    data_path = archives.resolve_inside(model_path.parent, location)
    # Model caches symlink both files into one blob directory, so that directory is allowed too.
    allowed_directories = (model_path.parent.resolve(), model_path.resolve().parent)
    if not data_path or not any(map(data_path.resolve().is_relative_to, allowed_directories)):
        message = (
            f"'{model_path.name}' references the external data file '{location}', "
            "which is outside its directory."
        )
        hint = "Save the model again with its external data file in the same directory."
        raise InputError(ErrorCode.UNSAFE_WEIGHTS_PATH, message, hint)
    if not data_path.is_file():
        message = (
            f"'{model_path.name}' references the external data file '{location}', which is missing."
        )
        hint = "Put that file beside the model; over REST, send both in a zip or as 'model' parts."
        raise InputError(ErrorCode.MISSING_WEIGHTS, message, hint)
    return data_path
