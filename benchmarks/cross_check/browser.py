"""onnxruntime-web's JavaScript WebGPU backend, in Chromium, whose software adapter has no FP16."""

import atexit
import mimetypes
import shutil
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from common import RuntimeResult, install_onnxruntime_web, serialize_feed
from playwright.sync_api import Page, Route, sync_playwright

_ONNXRUNTIME_WEB_VERSION = "1.31.1"
# WebGPU needs a secure origin. No server listens there: Playwright intercepts every request.
_ORIGIN = "http://localhost"
_CHROMIUM_FLAGS = ["--enable-unsafe-webgpu", "--disable-background-networking", "--disable-quic"]
_INFERENCE_SCRIPT = """async (serializedFeed) => {
  const ort = await import("/ort.all.min.mjs");
  ort.env.wasm.numThreads = 1;

  // The runtime falls back to WebAssembly without an error, so count the GPU dispatches.
  let dispatchCount = 0;
  const dispatchWorkgroups = GPUComputePassEncoder.prototype.dispatchWorkgroups;
  GPUComputePassEncoder.prototype.dispatchWorkgroups = function (...workgroupCounts) {
    dispatchCount += 1;
    return dispatchWorkgroups.apply(this, workgroupCounts);
  };

  const session = await ort.InferenceSession.create("/model", { executionProviders: ["webgpu"] });
  const feed = {};
  for (const [name, tensorArguments] of Object.entries(serializedFeed)) {
    feed[name] = new ort.Tensor(...tensorArguments);
  }
  const outputs = await session.run(feed);
  if (dispatchCount === 0) throw new Error("The inference dispatched no WebGPU workgroups.");
  return session.outputNames.map((name) => Array.from(outputs[name].data, Number));
}"""


@cache
def _open_page() -> Page:
    """Launch Chromium, with a blank page from which onnxruntime-web can be imported."""
    bundle_directory = install_onnxruntime_web(_ONNXRUNTIME_WEB_VERSION) / "dist"
    files_by_url_path = {f"/{path.name}": path for path in bundle_directory.iterdir()}

    def handle_request(route: Route) -> None:
        if path := files_by_url_path.get(urlsplit(route.request.url).path):
            route.fulfill(path=path, content_type=mimetypes.guess_type(path)[0])
        else:
            route.fulfill(body="", content_type="text/html")

    playwright = sync_playwright().start()
    atexit.register(playwright.stop)
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=_CHROMIUM_FLAGS
    )
    page = browser.new_page()
    page.route("**/*", handle_request)
    page.goto(_ORIGIN)
    return page


def run_model(model_path: Path, feed: dict[str, np.ndarray], target_name: str) -> RuntimeResult:
    page = _open_page()
    page.route("**/model", lambda route: route.fulfill(path=model_path), times=1)
    outputs = page.evaluate(_INFERENCE_SCRIPT, serialize_feed(feed))
    return RuntimeResult([np.array(output) for output in outputs])
