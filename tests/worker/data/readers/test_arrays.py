import numpy as np
import onnx
from numpy.lib import format as npy_format

from worker.assertions import raises_input_error
from worker.data.datasets import ARRAY_INPUTS, LABEL_BUDGET


def test_read_npz_rejects_pickled_array(load_samples, samples_directory):
    np.savez(samples_directory / "bad.npz", x=np.array([{}]))
    with raises_input_error("bad_samples", "bad.npz", "pickle"):
        load_samples(samples_directory, ARRAY_INPUTS, budget=LABEL_BUDGET)


def test_read_npy_rejects_header_without_data(load_samples, samples_directory):
    with (samples_directory / "a.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 3)}
        npy_format.write_array_header_1_0(file, header)
    with raises_input_error("bad_samples", "'a.npy'", str([1 << 40, 3]), "truncated"):
        load_samples(samples_directory)


def test_read_pb_rejects_external_data(load_samples, tmp_path, samples_directory):
    outside_file = tmp_path / "outside"
    outside_file.write_bytes(bytes(4))
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, dims=[1])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(outside_file))
    (samples_directory / "input_0.pb").write_bytes(tensor.SerializeToString())
    with raises_input_error("bad_samples", "'input_0.pb'", "external data"):
        load_samples(samples_directory)
