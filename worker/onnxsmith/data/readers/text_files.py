"""Reads the lines of a text file, with automatic encoding detection."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from onnxsmith.common.charsets import DETECTION_BYTES, detect_encoding
from onnxsmith.data.readers.raw_sample import SampleFile, create_samples_error

# Concatenated files contain byte-order marks, and DOS tools end a file with Ctrl-Z.
_STRIPPED_CHARACTERS = "\ufeff\x1a"
# The "surrogateescape" error handler maps undecodable bytes to this range.
_UNDECODED_BYTE_PATTERN = re.compile("[\udc80-\udcff]")


class TextLine(NamedTuple):
    line_number: int
    text: str


def iter_lines(file: SampleFile) -> Iterator[str]:
    """Yield every line of `file`, terminated by a line feed."""
    with file.path.open("rb") as stream:
        encoding = detect_encoding(stream.read(DETECTION_BYTES))
    hint = "Save the file as UTF-8 ('CSV UTF-8' in Excel)."
    if encoding is None:
        raise create_samples_error(f"'{file.name}' contains binary data; expected text.", hint)
    line_number = 1
    try:
        with file.path.open(encoding=encoding, errors="surrogateescape") as text_stream:
            for line_number, line in enumerate(text_stream, 1):
                if "\0" in line:
                    message = f"Line {line_number} of '{file.name}' contains a NUL character."
                    raise create_samples_error(message, f"Remove it. {hint}")
                if _UNDECODED_BYTE_PATTERN.search(line):
                    raise UnicodeError
                yield line.rstrip("\n").strip(_STRIPPED_CHARACTERS) + "\n"
    except UnicodeError:
        message = f"Line {line_number} of '{file.name}' is not valid {encoding} text."
        raise create_samples_error(message, hint) from None


def iter_nonblank_lines(file: SampleFile) -> Iterator[TextLine]:
    """Yield the lines of `file` that are not blank, without surrounding whitespace."""
    for line_number, line in enumerate(iter_lines(file), 1):
        if text := line.strip():
            yield TextLine(line_number, text)
