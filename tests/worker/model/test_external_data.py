import shutil

import numpy as np
import onnx
import pytest

from worker import builders
from worker.assertions import raises_input_error
from worker.model.examples import FEED, make_matmul_model, save_with_external_data


@pytest.mark.parametrize("layout", ["file", "directory", "zip", "gztar", "cache_symlinks"])
def test_optimize_embeds_external_data(
    optimize_path, tmp_path, input_directory, output_directory, layout
):
    expected = save_with_external_data(input_directory)
    model_path = input_directory / "net.onnx"
    match layout:
        case "directory":
            model_path = input_directory
        case "zip" | "gztar":
            model_path = shutil.make_archive(
                tmp_path / "net", layout, tmp_path, input_directory.name
            )
        case "cache_symlinks":
            (tmp_path / "blobs").mkdir()
            for index, path in enumerate(list(input_directory.iterdir())):
                blob_path = path.rename(tmp_path / "blobs" / str(index))
                path.symlink_to(blob_path)
    optimize_path(model_path)
    optimized = onnx.load(output_directory / "model.onnx", load_external_data=False)
    np.testing.assert_allclose(builders.run_model(optimized, FEED)[0], expected, rtol=1e-5)


def test_optimize_rejects_truncated_or_missing_data_file(optimize_path, input_directory):
    model_path = input_directory / "m.onnx"
    data_path = input_directory / "m.data"
    onnx.save(make_matmul_model(), model_path, save_as_external_data=True, location=data_path.name)
    data_path.write_bytes(bytes(100))
    with raises_input_error("truncated_weights", "'m.data'", "'w'", "100", "12,288"):
        optimize_path(model_path)
    data_path.unlink()
    with raises_input_error("missing_weights", "'m.data'", "zip"):
        optimize_path(model_path)
