"""The result type and the helpers that the runtime adapters share."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

_CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
TOOLS_DIRECTORY = _CACHE_DIRECTORY / "onnxsmith/cross-check"


class RuntimeResult(NamedTuple):
    outputs: list[np.ndarray]
    # The nodes that fell back, or None if the runtime reports no placement.
    fallback_names: set[str] | None = None
    # The nodes that remain after the runtime's own optimizations, or None if it renames them all.
    node_names: set[str] | None = None


def install_onnxruntime_web(version: str) -> Path:
    """Install `version` of the npm package unless it is cached, and return its directory."""
    prefix = TOOLS_DIRECTORY / f"web-{version}"
    package_directory = prefix / "node_modules/onnxruntime-web"
    if not package_directory.exists():
        command = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", str(prefix)]
        subprocess.run([*command, f"onnxruntime-web@{version}"], check=True)
    return package_directory


def serialize_feed(feed: dict[str, np.ndarray]) -> dict[str, list[object]]:
    """Convert each input to the arguments (type, data, dims) of onnxruntime-web's `Tensor`."""
    return {
        name: [array.dtype.name, array.ravel().tolist(), array.shape]
        for name, array in feed.items()
    }
