"""Readers for NumPy .npy and .npz files, safetensors, and the .pb files of ONNX test data."""

import math
import re
import tokenize
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.lib import format as npy_format

from onnxsmith.common import archives, limits
from onnxsmith.common.errors import ErrorCode, InputError, format_names
from onnxsmith.data.readers.raw_sample import (
    UNNAMED_KEY,
    LazyArray,
    RawSample,
    SampleFile,
    create_samples_error,
)
from onnxsmith.model import weight_store
from onnxsmith.model.interface import ModelInput

SUFFIXES = (".npz", ".npy", ".safetensors")
PB_NAME_PATTERN = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_PARSE_ERRORS = (
    *archives.CORRUPTION_ERRORS,
    ValueError,
    TypeError,
    KeyError,
    SyntaxError,
    OverflowError,
    OSError,
    tokenize.TokenError,
)


def read_npz(file: SampleFile) -> Iterator[RawSample]:
    """Yield one raw sample, whose arrays are readable until the iterator advances."""
    with ExitStack() as streams:
        with _translate_parse_errors(file, "an .npz file"):
            archive = streams.enter_context(archives.open_zip(file.path))
            members = [info for info in archive.infolist() if archives.is_visible(info.filename)]
            total_bytes = sum(member.file_size for member in members)
            limits.UNPACKED_SIZE.check_amount(total_bytes, f"'{file.name}' unpacks to")
            arrays = {}
            for member in members:
                stream = streams.enter_context(archive.open(member))
                key = member.filename.removesuffix(".npy")
                arrays[key] = _open_npy_stream(file, stream, member.file_size)
        yield RawSample(file.name, arrays, may_be_stack=True)


def read_npy(sample_name: str, files_by_key: Mapping[str, SampleFile]) -> Iterator[RawSample]:
    """Yield one raw sample with an array per file, readable until the iterator advances."""
    with ExitStack() as streams:
        arrays = {}
        for key, file in files_by_key.items():
            with _translate_parse_errors(file, "an .npy file"):
                stream = streams.enter_context(file.path.open("rb"))
                arrays[key] = _open_npy_stream(file, stream, file.path.stat().st_size)
        yield RawSample(sample_name, arrays, may_be_stack=True)


def load_npy(file: SampleFile) -> np.ndarray:
    """Read a whole .npy file into memory."""
    raw_samples = read_npy(file.name, {UNNAMED_KEY: file})
    [array] = [raw_sample.values[UNNAMED_KEY][:] for raw_sample in raw_samples]
    return np.asarray(array)


def _open_npy_stream(file: SampleFile, stream: IO[bytes], stream_bytes: int) -> LazyArray:
    if npy_format.read_magic(stream) == (1, 0):
        read_header = npy_format.read_array_header_1_0
    else:
        read_header = npy_format.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):
        shape, is_fortran_order, dtype = read_header(stream)
    if dtype.hasobject:
        # Rejected on access, since it may be a label that the job does not need.
        return LazyArray(file.name, shape, dtype.itemsize, partial(_reject_pickle, file))
    data_offset = stream.tell()
    data_bytes = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or data_offset + data_bytes > stream_bytes or not dtype.itemsize:
        message = f"'{file.name}' declares {dtype} {list(shape)}, but does not contain that data."
        raise create_samples_error(message, "It is truncated or corrupt: save or copy it again.")

    def read_rows(rows: slice) -> np.ndarray:
        with _translate_parse_errors(file, "a NumPy file"):
            if not shape:
                stream.seek(data_offset)
                return np.frombuffer(stream.read(data_bytes), dtype).reshape(())
            start, stop, _ = rows.indices(shape[0])
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            stream.seek(data_offset + start * row_bytes)
            data = stream.read((stop - start) * row_bytes)
            return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])

    if is_fortran_order and len(shape) > 1:  # rows are not contiguous, so read all of them
        subject = f"The Fortran-order array in '{file.name}' requires"
        limits.SAMPLE_SIZE.check_amount(data_bytes, subject)
        array = np.frombuffer(stream.read(data_bytes), dtype).reshape(shape, order="F")
        return LazyArray(file.name, shape, dtype.itemsize, array.__getitem__)
    return LazyArray(file.name, shape, dtype.itemsize, read_rows)


def _reject_pickle(file: SampleFile, _rows: slice) -> np.ndarray:
    message = f"'{file.name}' contains pickled Python objects, which are never loaded."
    hint = "Save numeric arrays, with one file per shape, and save text with dtype=str."
    raise create_samples_error(message, hint)


def read_safetensors(file: SampleFile) -> Iterator[RawSample]:
    from safetensors import SafetensorError, safe_open

    @contextmanager
    def open_tensors() -> Iterator[Any]:
        # Reopened for each read, since the pages of a file that stays mapped count as resident.
        with (
            _translate_parse_errors(file, "a safetensors file", SafetensorError, AttributeError),
            safe_open(file.path, "np") as tensors,
        ):
            yield tensors

    def read_rows(key: str, shape: tuple[int, ...], rows: slice) -> np.ndarray:
        with open_tensors() as tensors:
            if rows != slice(None) and 0 not in shape:
                return np.asarray(tensors.get_slice(key)[rows])
            array = tensors.get_tensor(key)
            return np.asarray(array[rows] if shape else array)

    arrays = {}
    with open_tensors() as tensors:
        for key in list(tensors.keys()):
            tensor = tensors.get_slice(key)
            shape = tuple(tensor.get_shape())
            bit_width = re.search(r"\d+", tensor.get_dtype())  # "F32" or "I64"; "BOOL" has none
            item_bytes = int(bit_width[0]) // 8 if bit_width else 1
            arrays[key] = LazyArray(file.name, shape, item_bytes, partial(read_rows, key, shape))
    yield RawSample(file.name, arrays, may_be_stack=True)


def read_pb(
    sample_name: str, files: Sequence[SampleFile], inputs: Sequence[ModelInput]
) -> Iterator[RawSample]:
    """Yield one raw sample. `input_K.pb` feeds the input that it names, or else input K."""
    ordered_inputs = sorted(inputs, key=lambda model_input: model_input.has_default)
    input_names = {model_input.name for model_input in inputs}
    values: dict[str, Any] = {}
    for file in files:
        index = int(PB_NAME_PATTERN.findall(file.path.name)[0])
        if index >= len(ordered_inputs):
            message = (
                f"'{file.name}' is for input {index}, "
                f"but the model's inputs are {format_names(input_names)}."
            )
            hint = "Provide the test data that was generated for this model."
            raise InputError(ErrorCode.SAMPLE_NAME, message, hint)
        limits.SAMPLE_SIZE.check_amount(file.path.stat().st_size, f"'{file.name}' requires")
        model_input = ordered_inputs[index]
        expected_format = f"{model_input.format_signature()} in ONNX protobuf format"
        with _translate_parse_errors(file, expected_format, DecodeError, IndexError):
            proto = _get_proto_class(model_input).FromString(file.path.read_bytes())
            key = proto.name if proto.name in input_names else model_input.name
            if key in values:
                message = f"'{sample_name}' has two files for the input '{key}'."
                raise InputError(ErrorCode.SAMPLE_NAME, message, "Remove one of them.")
            values[key] = _decode_proto(file, proto)
    yield RawSample(sample_name, values)


def _get_proto_class(model_input: ModelInput) -> Any:
    if not (model_input.is_required or model_input.has_default):
        return onnx.OptionalProto
    if model_input.container_type == "sequence":
        return onnx.SequenceProto
    return onnx.MapProto if model_input.container_type == "map" else onnx.TensorProto


def _decode_proto(file: SampleFile, proto: Any) -> Any:
    match proto:
        case onnx.OptionalProto():
            for field in ("tensor_value", "sequence_value"):
                if proto.HasField(field):
                    return _decode_proto(file, getattr(proto, field))
            return None
        case onnx.SequenceProto():
            return [_decode_proto(file, tensor) for tensor in proto.tensor_values]
        case onnx.MapProto():
            keys = [*proto.keys, *(key.decode() for key in proto.string_keys)]
            return dict(zip(keys, _decode_proto(file, proto.values), strict=True))
    if weight_store.is_external(proto):
        message = f"The tensor in '{file.name}' uses external data, which samples do not support."
        raise create_samples_error(message, "Save the tensor with its data inline.")
    if proto.data_type != onnx.TensorProto.STRING:
        declared_bytes = weight_store.get_data_bytes(proto)
        limits.SAMPLE_SIZE.check_amount(declared_bytes, f"'{file.name}' declares")
    return onnx.numpy_helper.to_array(proto)


@contextmanager
def _translate_parse_errors(
    file: SampleFile, expected_format: str, *extra_error_classes: type[Exception]
) -> Iterator[None]:
    error_classes: tuple[type[Exception], ...] = (*_PARSE_ERRORS, *extra_error_classes)
    try:
        yield
    except error_classes:
        message = f"'{file.name}' is corrupt, or is not {expected_format}."
        hint = "Save or copy it again. docs/samples.md lists the supported formats."
        raise create_samples_error(message, hint) from None
