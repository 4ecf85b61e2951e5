"""Assertions shared by the engine's tests."""

from contextlib import contextmanager

import pytest

from onnxsmith.common.errors import InputError


@contextmanager
def raises_input_error(code, *substrings):
    """Expect an `InputError` with `code`, a hint, and each of `substrings` in its text."""
    with pytest.raises(InputError) as exception_info:
        yield
    error = exception_info.value
    assert error.code == code, error
    assert error.hint
    missing_substrings = [substring for substring in substrings if substring not in str(error)]
    assert missing_substrings == [], error
