"""ONNX Runtime's XNNPACK execution provider, through onnxruntime-web in Node.js."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
from common import RuntimeResult, install_onnxruntime_web, serialize_feed
from plugins import build_result

from onnxsmith.runtimes.base import NodeAssignment

# The last release that includes the XNNPACK execution provider.
_ONNXRUNTIME_WEB_VERSION = "1.16.3"
_SCRIPT_PATH = Path(__file__).with_name("xnnpack.cjs")
_MAX_LOG_LENGTH = 600
# The verbose log has a line for each provider, followed by a line for each of its nodes.
_PLACEMENT_LINE = re.compile(
    r"placed on \[(?P<provider>\w+)\]"
    r"|VerifyEachNodeIsAssignedToAnEp\]\s+(?P<op_type>\w+) \((?P<name>.*)\)"
)
_LAYOUT_TRANSPOSE_NAME = re.compile(r"Transpose(_\w+)?")


def _parse_assignments(log: str) -> list[NodeAssignment]:
    assignments = []
    is_on_cpu = False
    for line in _PLACEMENT_LINE.finditer(log):
        if line["provider"]:
            is_on_cpu = line["provider"] == "CPUExecutionProvider"
            continue
        op_type = line["op_type"]
        # The runtime inserts Transposes around each XNNPACK kernel, which are not fallbacks.
        if op_type == "Transpose" and _LAYOUT_TRANSPOSE_NAME.fullmatch(line["name"]):
            continue
        assignments.append(NodeAssignment(line["name"], op_type.removeprefix("Fused"), is_on_cpu))
    return assignments


def run_model(model_path: Path, feed: dict[str, np.ndarray], target_name: str) -> RuntimeResult:
    feed_path = model_path.with_name("feed.json")
    outputs_path = model_path.with_name("outputs.json")
    feed_path.write_text(json.dumps(serialize_feed(feed)))
    package_directory = install_onnxruntime_web(_ONNXRUNTIME_WEB_VERSION)
    command = ["node", _SCRIPT_PATH, package_directory, model_path, feed_path, outputs_path]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if process.returncode:
        raise SystemExit(process.stdout[-_MAX_LOG_LENGTH:])
    outputs = [np.array(output) for output in json.loads(outputs_path.read_text())]
    return build_result(outputs, model_path, target_name, _parse_assignments(process.stdout))
