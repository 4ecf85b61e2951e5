"""Request validation, which converts Pydantic's errors to `InputError`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from onnxsmith.common.errors import InputError
from onnxsmith_service.common.errors import ServiceErrorCode

API_DOCS_HINT = "The server's /docs page lists every endpoint with its parameters."
# Segments of an error's `loc` that FastAPI and Pydantic add, and that are not field names.
_LOCATION_MARKERS = ("query", "path", "header", "[key]")


def validate_request[Model: BaseModel](
    model_class: type[Model], raw_request: bytes | Mapping[str, Any]
) -> Model:
    """Parse `raw_request`, which is JSON or a mapping. Raises `InputError` if it is invalid."""
    try:
        if isinstance(raw_request, bytes):
            text = raw_request.decode("utf-8-sig", errors="replace")
            return model_class.model_validate_json(text)
        return model_class.model_validate(raw_request)
    except ValidationError as error:
        raise create_validation_error(error.errors()) from None


def create_validation_error(errors: Sequence[Mapping[str, Any]]) -> InputError:
    """Convert the first of Pydantic's `errors` for a request."""
    first_error = errors[0]
    segments = [str(segment) for segment in first_error["loc"] if segment not in _LOCATION_MARKERS]
    field_path = ".".join(segments)
    cause = first_error["msg"].removeprefix("Value error, ")
    if first_error["type"] == "extra_forbidden":
        message = f"The request's '{field_path}' is not a parameter of this endpoint."
    elif segments:
        message = f"The request's '{field_path}' is invalid: {cause}."
    else:
        message = f"The request's body is invalid: {cause}."
    return InputError(ServiceErrorCode.BAD_REQUEST, message, API_DOCS_HINT)
