"""OpenAPI schemas of request bodies, which FastAPI cannot infer because the routes parse them."""

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

from onnxsmith_service.api.request_body import JSON_MEDIA_TYPE, MULTIPART_MEDIA_TYPE

_FILE_PART_SCHEMA = {"type": "array", "items": {"type": "string", "format": "binary"}}
# The fields that are structured in JSON, but text in a form.
_FORM_FIELD_SCHEMAS = {
    "spec": {"type": "string", "description": "JSON or YAML"},
    "labels": {"type": "array", "items": {"type": "string"}, "description": "Each NAME=VALUE"},
    "baseline": {"type": "string", "description": "A job's id, a label, or JSON"},
}


def describe_request_body(
    model_class: type[BaseModel] | None = None, file_part_names: Collection[str] = ()
) -> dict[str, Any]:
    """Return the `openapi_extra` of a route.

    The body is `model_class` as JSON, or a form with its fields and `file_part_names`.
    """
    schema = model_class.model_json_schema() if model_class else {"properties": {}}
    definitions = schema.pop("$defs", {})
    schema = _inline_references(schema, definitions)
    content: dict[str, Any] = {}
    if file_part_names:
        properties: dict[str, Any] = dict.fromkeys(file_part_names, _FILE_PART_SCHEMA)
        for name, field_schema in schema["properties"].items():
            properties[name] = _FORM_FIELD_SCHEMAS.get(name, field_schema)
        content[MULTIPART_MEDIA_TYPE] = {"schema": {"type": "object", "properties": properties}}
    if model_class:
        content[JSON_MEDIA_TYPE] = {"schema": schema}
    return {"requestBody": {"content": content}}


def _inline_references(schema: Any, definitions: dict[str, Any]) -> Any:
    match schema:
        case list():
            return [_inline_references(item, definitions) for item in schema]
        case {"$ref": reference}:
            definition_name = reference.rpartition("/")[2]
            return _inline_references(definitions[definition_name], definitions)
        case dict():
            return {key: _inline_references(value, definitions) for key, value in schema.items()}
    return schema
