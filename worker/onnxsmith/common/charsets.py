"""Character encodings of text files and file names."""

DETECTION_BYTES = 4 << 20
# Unicode, and the Windows code pages in which Excel saves its default CSV format.
_ENCODINGS = (
    "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 "
    "cp874 cp932 cp949 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 big5 gb18030"
).split()
_SURROGATES_TO_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


def detect_encoding(data: bytes) -> str | None:
    """Return the encoding of the first DETECTION_BYTES of `data`, or None for binary data."""
    # Most specs are plain ASCII, which is not worth the import. NUL bytes indicate UTF-16.
    if data.isascii() and b"\0" not in data:
        return "utf-8"
    import chardet

    return chardet.detect(data, max_bytes=DETECTION_BYTES, include_encodings=_ENCODINGS)["encoding"]


def replace_surrogates(file_name: str) -> str:
    """Map the non-UTF-8 bytes of `file_name` to Latin-1, so that JSON and SQL can store it."""
    return file_name.translate(_SURROGATES_TO_LATIN_1)
