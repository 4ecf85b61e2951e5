"""Field types and the base class that several models share."""

import secrets
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

ID_PATTERN = r"^[A-Za-z0-9_-]{1,100}$"
LABEL_NAME_PATTERN = r"[A-Za-z0-9_./-]{1,64}"
_PRINTABLE_CHARACTER_PATTERN = r"[^\x00-\x1f\x7f]"
_ID_RANDOM_BYTES = 8
_EMPTY_VALUES = (None, "", [""])

Id = Annotated[str, Field(pattern=ID_PATTERN)]
SingleLineText = Annotated[
    str, Field(max_length=255, pattern=rf"^{_PRINTABLE_CHARACTER_PATTERN}*$")
]
# In the form NAME=VALUE.
Label = Annotated[
    str, Field(max_length=320, pattern=rf"^{LABEL_NAME_PATTERN}={_PRINTABLE_CHARACTER_PATTERN}*$")
]


def generate_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(_ID_RANDOM_BYTES)}"


class RequestModel(BaseModel):
    """The base of request models. An empty field, as forms and CI variables send, is unset."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, dict):
            return raw_value
        return {name: value for name, value in raw_value.items() if value not in _EMPTY_VALUES}
