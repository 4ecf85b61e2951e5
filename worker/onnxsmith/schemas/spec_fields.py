"""The field types and the base class of the spec's sections."""

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from onnxsmith.common.errors import ErrorCode, InputError, suggest_name

# As a validation context, this makes every nested section drop its unknown fields.
_IGNORE_UNKNOWN_FIELDS = object()
_MAX_COUNT = 1 << 40

format_value = reprlib.Repr(maxlevel=2, maxstring=80).repr


class SpecError(ValueError):
    """An invalid field or section. `parse_spec` adds its path and raises `InputError`."""

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(f"{reason}. {hint}")
        self.reason = reason
        self.hint = hint


def create_choice_validator(literal_type: Any, **aliases: str) -> BeforeValidator:
    """Accept the values of `literal_type`, and `aliases` for them, in any letter case."""
    choices: tuple[str, ...] = get_args(literal_type)

    def parse_choice(raw_value: Any) -> str:
        if not isinstance(raw_value, str | int):
            reason = f"expected a string, got {format_value(raw_value)}"
            raise SpecError(reason, suggest_name("", choices))
        name = str(raw_value).strip().lower()
        name = aliases.get(name, name)
        if name not in choices:
            raise SpecError(f"unknown value '{raw_value}'", suggest_name(name, choices))
        return name

    return BeforeValidator(parse_choice)


def _parse_number(raw_value: Any) -> Any:
    """Convert a string that holds a decimal number or a fraction, such as "1/255"."""
    # Pydantic would coerce `true` to 1.
    if isinstance(raw_value, bool):
        raise SpecError(f"expected a number, got {str(raw_value).lower()}", "Write a number.")
    if not isinstance(raw_value, str):
        return raw_value
    numerator, slash, denominator = raw_value.partition("/")
    try:
        return float(numerator) / float(denominator) if slash else float(raw_value)
    except ValueError, ZeroDivisionError:
        hint = "Write a number such as 0.5 or 1200, with no unit, percent sign or comma."
        raise SpecError(f"expected a number, got '{raw_value}'", hint) from None


def _strip_string(raw_value: Any) -> Any:
    return raw_value.strip() if isinstance(raw_value, str) else raw_value


def wrap_scalar_in_list(raw_value: Any) -> Any:
    return [raw_value] if isinstance(raw_value, str | int | float) else raw_value


# A `type` statement would add a named definition to the JSON schema.
Number = Annotated[float, BeforeValidator(_parse_number)]
Integer = Annotated[int, BeforeValidator(_parse_number)]
Count = Annotated[Integer, Field(ge=1, le=_MAX_COUNT)]
Flag = Annotated[bool, BeforeValidator(_strip_string)]


def normalize_name(raw_name: object) -> str:
    """Convert a field name or a rule id to snake case."""
    return re.sub(r"[\s-]+", "_", str(raw_name).strip().lower())


def build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict. Raises `bad_spec` on a duplicate key, which parsers accept."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            message = f"Invalid spec: duplicate field '{key}'."
            raise InputError(ErrorCode.BAD_SPEC, message, "Remove one of the two.")
        mapping[key] = value
    return mapping


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


class Section(BaseModel):
    """An immutable mapping in a spec. A field that is null or blank keeps its default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, raw_fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(raw_fields, Mapping):
            return raw_fields
        fields = {}
        for raw_name, value in raw_fields.items():
            name = normalize_name(raw_name)
            if name in fields:
                raise SpecError(f"duplicate field '{name}'", "Remove one of the two.")
            if name in cls.model_fields:
                fields[name] = value
            elif info.context is not _IGNORE_UNKNOWN_FIELDS:
                raise SpecError(f"unknown field '{raw_name}'", cls.suggest_field(name))
        return {name: value for name, value in fields.items() if not _is_blank(value)}

    @classmethod
    def suggest_field(cls, unknown_name: str) -> str:
        """Return the hint for a field that this section does not have."""
        return suggest_name(unknown_name, cls.model_fields)

    @classmethod
    def parse_known_fields(cls, raw_fields: Any) -> Any:
        """Validate `raw_fields`, ignoring unknown fields at any depth, as a later release adds."""
        return cls.model_validate(raw_fields, context=_IGNORE_UNKNOWN_FIELDS)
