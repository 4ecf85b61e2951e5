"""Stores samples in one scratch file, so that memory does not grow with the sample count."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith.common import limits
from onnxsmith.data.sample import Sample
from onnxsmith.runtimes.base import Feed

# Reads one input value from the store's file.
type _ValueLoader = Callable[[BufferedReader], Any]


class SampleStore:
    """An append-only file of feeds."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add_sample(self, name: str, feed: Feed) -> Sample:
        """Append `feed` to the file, and return a sample that loads it on demand."""
        digest = hashlib.sha256()

        def write_value(value: Any) -> _ValueLoader:
            if isinstance(value, list):
                return partial(_load_sequence, [write_value(element) for element in value])
            decode_value: Callable[[bytearray], Any]
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                data = value.tobytes()
                decode_value = partial(_decode_numeric_array, value.dtype, value.shape)
            elif isinstance(value, dict):
                data = json.dumps(list(value.items())).encode()
                decode_value = _decode_map
            else:
                data = json.dumps(list(value.flat)).encode()
                decode_value = partial(_decode_string_array, value.shape)
            digest.update(f"{np.shape(value)}".encode())
            digest.update(data)
            offset = file.tell()
            file.write(data)
            return partial(_load_value, decode_value, offset, len(data))

        loaders = {}
        with self._path.open("ab") as file:
            for input_name in sorted(feed):  # the digest must not depend on the key order
                digest.update(f"{input_name} ".encode())
                loaders[input_name] = write_value(feed[input_name])
            limits.UNPACKED_SIZE.check_amount(file.tell(), "The preprocessed samples require")
        ordered_loaders = {input_name: loaders[input_name] for input_name in feed}
        return Sample(name, partial(self._load_feed, ordered_loaders), digest=digest.hexdigest())

    def _load_feed(self, loaders: dict[str, _ValueLoader]) -> Feed:
        with self._path.open("rb") as file:
            return {name: load_value(file) for name, load_value in loaders.items()}


def _load_value(
    decode_value: Callable[[bytearray], Any], offset: int, size_bytes: int, file: BufferedReader
) -> Any:
    data = bytearray(size_bytes)
    file.seek(offset)
    file.readinto(data)
    return decode_value(data)


def _load_sequence(loaders: list[_ValueLoader], file: BufferedReader) -> list[Any]:
    return [load_value(file) for load_value in loaders]


def _decode_numeric_array(dtype: np.dtype, shape: tuple[int, ...], data: bytearray) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape)


def _decode_string_array(shape: tuple[int, ...], data: bytearray) -> np.ndarray:
    return np.array(json.loads(data), object).reshape(shape)


def _decode_map(data: bytearray) -> dict[Any, Any]:
    return dict(json.loads(data))
