"""One temporary file that holds every large tensor of an optimization.

Graphs reference it as external data, so they stay cheap to clone, serialize and load into a
session, whatever the size of the model.
"""

import math
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxsmith.graph.constants import compute_byte_count
from onnxsmith.graph.metadata import MetadataKey
from onnxsmith.model.wire import ByteRange

# Tensors of at least this size are stored. The runtime's shape inference cannot read external data,
# so shapes and axes must be smaller.
MIN_STORED_BYTES = 8192
_ALIGNMENT_BYTES = 64
_COPY_CHUNK_BYTES = 1 << 18  # fits in the CPU cache
_MIN_MAPPABLE_BIT_WIDTH = 8
_NUMERIC_DTYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED, ir.DataType.STRING}


class ExternalData(NamedTuple):
    """The location of a tensor's external data."""

    location: str
    byte_range: ByteRange


class StoredTensor(ir.ExternalTensor):
    """A tensor that is memory-mapped only while its array is in use, so it is not kept resident."""

    def numpy(self) -> np.ndarray:
        if self.dtype.bitwidth < _MIN_MAPPABLE_BIT_WIDTH:  # packed elements must be unpacked
            return super().numpy()
        mapped = np.memmap(self.path, self.dtype.numpy(), "r", self.offset or 0, self.shape.numpy())
        return np.asarray(mapped)

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)


_STORED_COPY = MetadataKey[StoredTensor]("stored")


class WeightStore:
    """An append-only file of tensor data in `directory`."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.path = directory / "weights"
        self.path.touch()

    def store_tensor(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Return the stored copy of a large `tensor`, written once, and any other one unchanged."""
        if tensor.dtype == ir.DataType.STRING or isinstance(tensor, StoredTensor):
            return tensor
        if tensor.nbytes < MIN_STORED_BYTES:
            return tensor
        if (stored := _STORED_COPY.get(tensor)) is not None:
            return stored
        if isinstance(tensor, ir.ExternalTensor):  # a loaded model references only this store
            offset = tensor.offset or 0
        else:
            with self._open_for_append() as file:
                offset = file.tell()
                tensor.tofile(file)  # type: ignore[attr-defined]
        stored = StoredTensor(
            self.path.name,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=tensor.name or "",
            base_dir=self.directory,
        )
        _STORED_COPY.set(tensor, stored)
        return stored

    def store_initializers(self, graph: ir.Graph) -> None:
        """Replace the large initializers of `graph` by their stored copies."""
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.const_value = self.store_tensor(value.const_value)

    def import_data(
        self, tensor: onnx.TensorProto, source: BinaryIO, byte_range: ByteRange
    ) -> None:
        """Copy `byte_range` of `source` into the store, and make `tensor` reference the copy."""
        with self._open_for_append() as file:
            set_external_data(tensor, self.path.name, ByteRange(file.tell(), byte_range.length))
            copy_range(source, byte_range, file)

    def import_embedded_data(self, tensor: onnx.TensorProto) -> bool:
        """Move the data embedded in a large `tensor` into the store. Returns whether it moved."""
        if tensor.data_type not in _NUMERIC_DTYPES or get_data_bytes(tensor) < MIN_STORED_BYTES:
            return False
        float_data = tensor.float_data if tensor.data_type == onnx.TensorProto.FLOAT else ()
        data = tensor.raw_data or np.array(float_data, "<f4").tobytes()
        if is_external(tensor) or len(data) != get_data_bytes(tensor):
            return False
        tensor.ClearField("raw_data")
        tensor.ClearField("float_data")
        self.import_data(tensor, BytesIO(data), ByteRange(0, len(data)))
        return True

    def _open_for_append(self) -> BinaryIO:
        file = self.path.open("ab")
        pad_to_alignment(file, _ALIGNMENT_BYTES)
        return file


def pad_to_alignment(file: BinaryIO, alignment_bytes: int) -> None:
    file.write(bytes(-file.tell() % alignment_bytes))


def copy_range(source: BinaryIO, byte_range: ByteRange, destination: BinaryIO) -> None:
    source.seek(byte_range.offset)
    for copied_bytes in range(0, byte_range.length, _COPY_CHUNK_BYTES):
        destination.write(source.read(min(_COPY_CHUNK_BYTES, byte_range.length - copied_bytes)))


def get_data_bytes(tensor: onnx.TensorProto) -> int:
    """Return the data size that the shape and type of `tensor` imply."""
    return compute_byte_count(ir.DataType(tensor.data_type), math.prod(tensor.dims))


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def get_external_data(tensor: onnx.TensorProto) -> ExternalData:
    """Return the declared location and offset of `tensor`, with the length of its shape."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    byte_range = ByteRange(int(fields.get("offset", 0)), get_data_bytes(tensor))
    return ExternalData(fields.get("location", ""), byte_range)


def set_external_data(tensor: onnx.TensorProto, location: str, byte_range: ByteRange) -> None:
    clear_external_data(tensor)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value=str(byte_range.offset))
    tensor.external_data.add(key="length", value=str(byte_range.length))


def clear_external_data(tensor: onnx.TensorProto) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def embed_data(tensor: onnx.TensorProto, source: BinaryIO, byte_range: ByteRange) -> None:
    """Read `byte_range` of `source` into the `raw_data` of `tensor`."""
    clear_external_data(tensor)
    source.seek(byte_range.offset)
    tensor.raw_data = source.read(byte_range.length)
