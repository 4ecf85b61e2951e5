"""The compared optimizers, each configured as its documentation recommends.

Runs in the tool's environment: python third_party_tools.py TOOL MODEL SAMPLES OUTPUT
"""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

# Calibrators that retain every activation need gigabytes even for this many samples.
_CALIBRATION_SAMPLE_COUNT = 32
_MIN_PER_CHANNEL_OPSET = 13
# Only 7-bit weights avoid saturation on every x86 CPU, so ONNX Runtime's quantizers use them.
_REDUCED_RANGE_OPTIONS = {"per_channel": True, "reduce_range": True}
_PREPROCESSED_PATH = "preprocessed.onnx"


class ToolPaths(NamedTuple):
    model: str
    samples: str
    output: str


def _load_feeds(directory: str, max_count: int | None = None) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(path)) for path in sorted(Path(directory).iterdir())[:max_count]]


def _create_calibration_reader(directory: str) -> Any:
    """Create an object with the interface of ONNX Runtime's `CalibrationDataReader`."""
    feeds = iter(_load_feeds(directory, _CALIBRATION_SAMPLE_COUNT))
    return SimpleNamespace(get_next=partial(next, feeds, None))


def _preprocess_for_quantization(model_path: str) -> Any:
    """Simplify the model, and upgrade it to an opset that supports per-channel scales."""
    from onnx import load, version_converter
    from onnxsim import simplify

    model, _ = simplify(load(model_path))
    if max(opset.version for opset in model.opset_import) < _MIN_PER_CHANNEL_OPSET:
        model, _ = simplify(version_converter.convert_version(model, _MIN_PER_CHANNEL_OPSET))
    return model


def _run_onnxslim(paths: ToolPaths) -> None:
    from onnxslim import slim

    (feed,) = _load_feeds(paths.samples, 1)
    check_inputs = []
    for index, (name, array) in enumerate(feed.items()):
        np.save(f"{index}.npy", array)
        check_inputs.append(f"{name}:{index}.npy")
    slim(paths.model, paths.output, model_check=True, model_check_inputs=check_inputs)


def _run_onnxsim(paths: ToolPaths) -> None:
    from onnx import save
    from onnxsim import simplify

    (feed,) = _load_feeds(paths.samples, 1)
    shapes = {name: list(array.shape) for name, array in feed.items()}
    model, _ = simplify(paths.model, check_n=1, input_data=feed, test_input_shapes=shapes)
    save(model, paths.output)


def _run_ort_fp16(paths: ToolPaths) -> None:
    from onnx import load, save
    from onnxruntime.transformers import float16

    save(float16.convert_float_to_float16(load(paths.model), keep_io_types=True), paths.output)


def _run_ort_static(paths: ToolPaths) -> None:
    from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_static

    calibration_reader = _create_calibration_reader(paths.samples)
    quantize_static(
        _preprocess_for_quantization(paths.model),
        paths.output,
        calibration_reader,
        activation_type=QuantType.QUInt8,
        calibrate_method=CalibrationMethod.Percentile,
        extra_options={"CalibTensorRangeSymmetric": False},
        **_REDUCED_RANGE_OPTIONS,
    )


def _run_ort_dynamic(paths: ToolPaths) -> None:
    from onnxruntime import quantization

    quantization.quant_pre_process(paths.model, _PREPROCESSED_PATH, skip_symbolic_shape=True)
    quantization.quantize_dynamic(_PREPROCESSED_PATH, paths.output, **_REDUCED_RANGE_OPTIONS)


def _run_ort_int4(paths: ToolPaths) -> None:
    from onnx import load
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        load(paths.model), block_size=32, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    quantizer.model.save_model_to_file(paths.output)


def _run_onnxsim_static(paths: ToolPaths) -> None:
    from onnx import save
    from onnxsim.quark_compat import BiasCorrectionConfig, CLEConfig, ModelQuantizer, QConfig

    config = QConfig.get_default_config("U8S8_AAWS")
    config.algo_config = [CLEConfig(), BiasCorrectionConfig()]
    config.extra_options |= {"PerChannel": True, "ReduceRange": True}
    save(_preprocess_for_quantization(paths.model), _PREPROCESSED_PATH)
    calibration_reader = _create_calibration_reader(paths.samples)
    ModelQuantizer(config).quantize_model(_PREPROCESSED_PATH, paths.output, calibration_reader)


def _run_onnxsim_dynamic(paths: ToolPaths) -> None:
    from onnx import save
    from onnxsim import quantize_dynamic_matmul_integer_to_float as quantize

    save(quantize(_preprocess_for_quantization(paths.model)), paths.output)


def _run_nncf(paths: ToolPaths) -> None:
    from nncf import Dataset, QuantizationPreset, quantize
    from onnx import load, save

    feeds = _load_feeds(paths.samples)
    model = quantize(
        load(paths.model), Dataset(feeds), preset=QuantizationPreset.MIXED, subset_size=len(feeds)
    )
    save(model, paths.output)


def _run_olive_pass(pass_class: type, model_path: str, output_path: str, **config: Any) -> None:
    from olive.model import ONNXModelHandler
    from olive.passes.olive_pass import create_pass_from_dict

    olive_pass = create_pass_from_dict(pass_class, config, disable_search=True)
    output_model = olive_pass.run(ONNXModelHandler(model_path), "olive")
    shutil.move(output_model.model_path, output_path)


def _run_olive_peephole(paths: ToolPaths) -> None:
    from olive.passes.onnx.peephole_optimizer import OnnxPeepholeOptimizer

    _run_olive_pass(OnnxPeepholeOptimizer, paths.model, paths.output)


def _run_olive_static(paths: ToolPaths) -> None:
    from olive.data.registry import Registry
    from olive.passes.onnx.quantization import OnnxStaticQuantization
    from onnx import save

    Registry.register_dataloader("samples")(lambda dataset, **_: _load_feeds(paths.samples))
    save(_preprocess_for_quantization(paths.model), _PREPROCESSED_PATH)
    _run_olive_pass(
        OnnxStaticQuantization,
        _PREPROCESSED_PATH,
        paths.output,
        activation_type="uint8",
        data_config={"name": "samples", "dataloader_config": {"type": "samples"}},
        **_REDUCED_RANGE_OPTIONS,
    )


def _run_olive_dynamic(paths: ToolPaths) -> None:
    from olive.passes.onnx.quantization import OnnxDynamicQuantization

    _run_olive_pass(OnnxDynamicQuantization, paths.model, paths.output, **_REDUCED_RANGE_OPTIONS)


type ToolsByName = dict[str, Callable[[ToolPaths], None]]

SELF_VERIFYING_TOOLS: ToolsByName = {"onnxslim": _run_onnxslim, "onnxsim": _run_onnxsim}
LOSSLESS_TOOLS = SELF_VERIFYING_TOOLS | {"Olive": _run_olive_peephole}
FP16_TOOLS: ToolsByName = {"ONNX Runtime fp16": _run_ort_fp16}
STATIC_INT8_TOOLS: ToolsByName = {
    "ONNX Runtime static": _run_ort_static,
    "onnxsim static": _run_onnxsim_static,
    "NNCF": _run_nncf,
    "Olive static": _run_olive_static,
}
DYNAMIC_INT8_TOOLS: ToolsByName = {
    "ONNX Runtime dynamic": _run_ort_dynamic,
    "onnxsim dynamic": _run_onnxsim_dynamic,
    "Olive dynamic": _run_olive_dynamic,
}
INT4_TOOLS: ToolsByName = {"ONNX Runtime int4": _run_ort_int4}
_ALL_TOOLS = LOSSLESS_TOOLS | FP16_TOOLS | STATIC_INT8_TOOLS | DYNAMIC_INT8_TOOLS | INT4_TOOLS

if __name__ == "__main__":
    _ALL_TOOLS[sys.argv[1]](ToolPaths(*sys.argv[2:]))
