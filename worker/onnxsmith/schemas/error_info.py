"""An error in serializable form."""

from typing import Self

from pydantic import BaseModel, Field

from onnxsmith.common.errors import OnnxsmithError


class ErrorInfo(BaseModel):
    """The fields of an `OnnxsmithError`."""

    code: str = Field(description="A stable identifier of the error's category")
    message: str = Field(description="The cause of the error")
    hint: str = Field(description="How to fix the error")

    @classmethod
    def from_error(cls, error: OnnxsmithError) -> Self:
        return cls(code=error.code, message=error.message, hint=error.hint)
