"""Qualcomm's NPU (the HTP) through ONNX Runtime's QNN plug-in, which emulates it on x86-64."""

from collections.abc import Mapping
from types import ModuleType

from onnxsmith.runtimes.base import DeviceInfo, Runtime
from onnxsmith.runtimes.ort_plugin import OrtPluginRuntime

# With a `soc_model`, the emulator computes float models in FP16, as a device does.
_EMULATED_SOC_MODEL = "57"


def _create_options(module: ModuleType, device: DeviceInfo) -> Mapping[str, str]:
    options = {"backend_path": module.get_qnn_htp_path()}
    if device.is_emulated:
        options["soc_model"] = _EMULATED_SOC_MODEL
    return options


QNN_RUNTIME: Runtime = OrtPluginRuntime("onnxruntime_qnn", _create_options)
