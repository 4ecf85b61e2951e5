"""Measure time and peak memory for a large model with external data: upload, job and download."""

import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper
from service_common import create_argument_parser, harness, start_backend

from onnxsmith_service import Client

_WIDTH = 4096
_LAYER_BYTES = 4 * _WIDTH * _WIDTH
_SAMPLE_COUNT = 16
_DATA_FILE = "large.data"
_MEMORY_POLL_INTERVAL_S = 0.05


def write_model(directory: Path, size_gb: float, generator: np.random.Generator) -> Path:
    """Write a chain of residual dense layers with random weights, and return its path."""
    layer_count = round(size_gb * 1e9 / _LAYER_BYTES)
    nodes = []
    weights = []
    with (directory / _DATA_FILE).open("wb") as data_file:
        for index in range(layer_count):
            weights.append(_write_external_weight(f"w{index}", data_file, generator))
            nodes += [
                helper.make_node("MatMul", [f"x{index}", f"w{index}"], [f"product{index}"]),
                helper.make_node("Tanh", [f"product{index}"], [f"residual{index}"]),
                helper.make_node("Add", [f"x{index}", f"residual{index}"], [f"x{index + 1}"]),
            ]
    shape = ["N", _WIDTH]
    graph_input = helper.make_tensor_value_info("x0", TensorProto.FLOAT, shape)
    graph_output = helper.make_tensor_value_info(f"x{layer_count}", TensorProto.FLOAT, shape)
    graph = helper.make_graph(nodes, "large", [graph_input], [graph_output], weights)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    model_path = directory / "large.onnx"
    onnx.save(model, model_path)
    return model_path


def _write_external_weight(
    name: str, data_file: BinaryIO, generator: np.random.Generator
) -> TensorProto:
    tensor = TensorProto(
        name=name,
        dims=[_WIDTH, _WIDTH],
        data_type=TensorProto.FLOAT,
        data_location=TensorProto.EXTERNAL,
    )
    external_data = {"location": _DATA_FILE, "offset": data_file.tell(), "length": _LAYER_BYTES}
    for key, value in external_data.items():
        tensor.external_data.add(key=key, value=str(value))
    values = generator.random((_WIDTH, _WIDTH), np.float32) - 0.5
    data_file.write(values / np.float32(_WIDTH**0.5))
    return tensor


def write_samples(directory: Path, generator: np.random.Generator) -> None:
    directory.mkdir()
    for index in range(_SAMPLE_COUNT):
        np.savez(directory / f"{index}.npz", x0=generator.standard_normal((2, _WIDTH), np.float32))


def monitor_memory(server: Any, peak_bytes: Counter[str], stop_event: threading.Event) -> None:
    """Record the maximum resident memory of the server's processes in `peak_bytes`."""
    while not stop_event.wait(_MEMORY_POLL_INTERVAL_S):
        with suppress(psutil.NoSuchProcess):
            usages = [process.memory_info() for process in server.list_descendants()]
            current_bytes = {
                "API": psutil.Process(server.process.pid).memory_info().rss,
                "worker and job": sum(usage.rss for usage in usages),
                "worker and job without mapped files": sum(
                    usage.rss - usage.shared for usage in usages
                ),
            }
            peak_bytes |= Counter(current_bytes)


def run_job(url: str, model_path: Path, samples: Path, precision: str, output: Path) -> None:
    """Optimize the model through the service, and print the duration of each phase."""
    with Client(url) as client:
        start_s = time.monotonic()
        job = client.submit(model_path, samples, {"precision": precision})
        uploaded_s = time.monotonic()
        job = client.wait(job.id)
        finished_s = time.monotonic()
        report = client.finish(job, output)
        downloaded_s = time.monotonic()
    print(report.summary.headline)
    print(
        f"Upload {uploaded_s - start_s:.0f} s, job {finished_s - uploaded_s:.0f} s, "
        f"download {downloaded_s - finished_s:.0f} s"
    )


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--gb", type=float, default=3)
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    with start_backend(arguments.backend) as backend:
        samples_directory = backend.directory / "samples"
        output_directory = backend.directory / "out"
        generator = np.random.default_rng(0)
        model_path = write_model(backend.directory, arguments.gb, generator)
        write_samples(samples_directory, generator)
        server = harness.Server(backend)
        peak_bytes = Counter[str]()
        stop_event = threading.Event()
        threading.Thread(target=monitor_memory, args=(server, peak_bytes, stop_event)).start()
        try:
            run_job(
                server.url, model_path, samples_directory, arguments.precision, output_directory
            )
        finally:
            stop_event.set()
            server.stop()
        print({path.name: path.stat().st_size for path in output_directory.glob("model.*")})
        model_bytes = model_path.with_name(_DATA_FILE).stat().st_size
        for name, size_bytes in peak_bytes.items():
            ratio = size_bytes / model_bytes
            print(f"Peak RSS, {name}: {size_bytes / 1e6:,.0f} MB ({ratio:.2f} of the model)")


if __name__ == "__main__":
    main()
