"""Serialization of an onnx-ir model to protobuf, a session or a file."""

import logging
from functools import partial
from pathlib import Path
from typing import BinaryIO, Unpack

import onnx
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.metadata import HAS_ENCODED_TYPES
from onnxsmith.model import protos, weight_store, wire
from onnxsmith.model.loading import get_weight_store
from onnxsmith.model.unsupported_types import decode_unsupported_types
from onnxsmith.runtimes.base import Runtime, Session, SessionError, SessionOptions
from onnxsmith.runtimes.ort_cpu import CPU_RUNTIME

logger = logging.getLogger(__name__)

MAX_SINGLE_FILE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (1 << 20)
_PAGE_BYTES = 4096


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Serialize `model`, with its large weights as references into its weight store."""
    store = get_weight_store(model)
    for graph in graph_utils.get_all_graphs(model.graph):
        store.store_initializers(graph)
    proto = ir.serde.serialize_model(model)
    for graph_proto in protos.iter_graphs(proto):
        _prune_value_info(graph_proto)
    if HAS_ENCODED_TYPES.get(model.graph):
        decode_unsupported_types(proto)
    return proto


def open_session(
    model: ir.Model, *, runtime: Runtime = CPU_RUNTIME, **options: Unpack[SessionOptions]
) -> Session:
    """Create a session for `model`. `weights_directory` is set to that of its weight store."""
    options["weights_directory"] = get_weight_store(model).directory
    return runtime.create_session(to_proto(model), **options)


def open_saved_session(path: Path, **options: Unpack[SessionOptions]) -> Session:
    """Create a CPU session that memory-maps the large weights embedded in the file at `path`.

    Parsing them would copy each twice, which would dominate the peak memory of an optimization.
    """
    with path.open("rb") as file:
        proto, data_ranges = wire.read_stripped_model(file, weight_store.MIN_STORED_BYTES)
    for index, data_range in data_ranges.items():
        weight_store.set_external_data(proto.graph.initializer[index], path.name, data_range)
    mapped_options: SessionOptions = {**options, "weights_directory": path.parent}
    try:
        return CPU_RUNTIME.create_session(proto, **mapped_options)
    except SessionError as error:  # for example, shape inference needs one of the weights
        logger.debug("Cannot memory-map the weights of %s, so it is parsed: %s", path.name, error)
    return CPU_RUNTIME.create_session(path, **options)


def compute_file_size(model: ir.Model) -> int:
    """Return the approximate size in bytes of the saved model, including external data."""
    return _compute_total_bytes(to_proto(model))


def save_model(model: ir.Model, path: Path) -> tuple[Path, ...]:
    """Write `model` to `path`, and return the written files.

    Above `MAX_SINGLE_FILE_BYTES`, the weights are written to a second file, `path` plus ".data".
    """
    proto = to_proto(model)
    with get_weight_store(model).path.open("rb") as store_file, path.open("wb") as model_file:
        if _compute_total_bytes(proto) <= MAX_SINGLE_FILE_BYTES:
            _write_single_file(proto, store_file, model_file)
            return (path,)
        data_path = path.with_name(f"{path.name}.data")
        logger.info("The model exceeds protobuf's limit; saving weights to %s", data_path.name)
        _write_external_data(proto, store_file, data_path)
        model_file.write(proto.SerializeToString())
        return path, data_path


def _write_external_data(proto: onnx.ModelProto, store_file: BinaryIO, data_path: Path) -> None:
    """Copy the stored tensors to `data_path`, and make `proto` reference that file."""
    with data_path.open("wb") as data_file:
        for tensor in _get_stored_tensors(proto):
            source_range = weight_store.get_external_data(tensor).byte_range
            weight_store.pad_to_alignment(data_file, _PAGE_BYTES)
            destination_range = wire.ByteRange(data_file.tell(), source_range.length)
            weight_store.set_external_data(tensor, data_path.name, destination_range)
            weight_store.copy_range(store_file, source_range, data_file)


def _write_single_file(proto: onnx.ModelProto, store_file: BinaryIO, model_file: BinaryIO) -> None:
    """Stream the main graph's stored initializers, and embed all other stored tensors."""
    streamed_tensors = []
    embedded_initializers = []
    for tensor in proto.graph.initializer:
        if not weight_store.is_external(tensor):
            embedded_initializers.append(tensor)
            continue
        source_range = weight_store.get_external_data(tensor).byte_range
        weight_store.clear_external_data(tensor)
        write_data = partial(weight_store.copy_range, store_file, source_range)
        streamed_tensors.append(wire.StreamedTensor(tensor, source_range.length, write_data))
    proto.graph.ClearField("initializer")
    proto.graph.initializer.extend(embedded_initializers)
    for tensor in _get_stored_tensors(proto):
        source_range = weight_store.get_external_data(tensor).byte_range
        weight_store.embed_data(tensor, store_file, source_range)
    wire.write_model(model_file, proto, streamed_tensors)


def _get_stored_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    return list(filter(weight_store.is_external, protos.iter_tensors(proto)))


def _compute_total_bytes(proto: onnx.ModelProto) -> int:
    return proto.ByteSize() + sum(map(weight_store.get_data_bytes, _get_stored_tensors(proto)))


def _prune_value_info(graph: onnx.GraphProto) -> None:
    """Keep only the value info that a runtime may be unable to infer: that of custom operators."""
    custom_outputs = {name for node in graph.node if node.domain for name in node.output}
    retained = [
        value_info
        for value_info in graph.value_info
        if value_info.name in custom_outputs and not _is_unranked_tensor(value_info.type)
    ]
    graph.ClearField("value_info")
    graph.value_info.extend(retained)


def _is_unranked_tensor(value_type: onnx.TypeProto) -> bool:
    return value_type.HasField("tensor_type") and not value_type.tensor_type.HasField("shape")
