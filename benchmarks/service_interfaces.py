"""Measure the wall time of each operation through each interface, with a warm local service.

The library's time covers the call, and the CLI's includes its startup. REST is the Python client,
from upload to download. The dashboard is Chromium, from selecting the files to the finished page.
Every run uploads its files again, and none reuses a result.
"""

import argparse
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from service_common import (
    TWO_WORKERS_READY_PATTERN,
    driving,
    harness,
    measure_duration_s,
    start_backend,
)

import onnxsmith
from onnxsmith_service import Client

_TIMEOUT_S = 600


@dataclass(frozen=True)
class Operation:
    # The name of the library function, the command and the client method.
    name: str
    model_paths: list[Path]
    samples_directory: Path
    spec_path: Path
    output_directory: Path | None

    def call_function(self, interface: Any) -> None:
        """Call the operation on `interface`, which is the library or a client."""
        function = getattr(interface, self.name)
        options = {"out": self.output_directory} if self.output_directory else {}
        function(*self.model_paths, self.samples_directory, self.spec_path.read_text(), **options)


class InterfaceTimes(NamedTuple):
    operation_name: str
    library_s: float | None = None
    cli_s: float | None = None
    rest_s: float | None = None
    dashboard_s: float | None = None


def create_operations(model_path: Path, samples: Path, directory: Path) -> list[Operation]:
    spec_path = directory / "spec.json"
    spec_path.write_text(harness.UNTIMED_SPEC)
    result_path = directory / "optimized/model.onnx"
    return [
        Operation("optimize", [model_path], samples, spec_path, result_path.parent),
        Operation("compare", [model_path, result_path], samples, spec_path, directory / "compared"),
        Operation("inspect", [model_path], samples, spec_path, None),
    ]


def _measure_call_s(operation: Operation) -> float:
    getattr(onnxsmith, operation.name)  # Excludes the lazy import from the measurement.
    return measure_duration_s(operation.call_function, onnxsmith)


def measure_library_s(operation: Operation) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_measure_call_s, operation).result()


def run_cli(operation: Operation) -> None:
    options = ["--samples", operation.samples_directory, "--spec", operation.spec_path]
    if operation.output_directory:
        options += ["--out", operation.output_directory]
    arguments = [operation.name, *operation.model_paths, *options]
    result = harness.run_command(*arguments, timeout_s=_TIMEOUT_S)
    assert result.returncode == 0, result.stderr


def submit_form(operation: Operation, page: Any) -> None:
    for field_name, path in zip(("model", "candidate"), operation.model_paths, strict=False):
        page.locator(f"input[name={field_name}]").set_input_files(path)
    page.get_by_label("Samples directory").set_input_files(operation.samples_directory)
    if operation.name == "inspect":
        _wait_until_visible(page, page.locator("#sample-check .good"))
        return
    driving.type_spec(page, operation.spec_path.read_text())
    driving.click_button(page, operation.name.capitalize())
    _wait_until_visible(page, page.locator("#report"))
    page.frame_locator("#report").locator(".headline").wait_for()


def _wait_until_visible(page: Any, locator: Any) -> None:
    """Poll for `locator`, since Playwright's own waits poll only every 0.5 s."""
    alerts = page.locator("[role=alert]:visible")
    harness.wait_until(locator.or_(alerts).first.is_visible, _TIMEOUT_S)
    assert not alerts.count(), alerts.all_inner_texts()


def measure_operation(operation: Operation, server: Any, browser: Any) -> Iterator[InterfaceTimes]:
    library_s = measure_library_s(operation)
    cli_s = measure_duration_s(run_cli, operation)
    with Client(server.url) as client:
        rest_s = measure_duration_s(operation.call_function, client)
    server.delete_all_resources()
    with closing(browser.new_page()) as page:
        page.goto(server.url + ("/compare" if operation.name == "compare" else "/"))
        dashboard_s = measure_duration_s(submit_form, operation, page)
        yield InterfaceTimes(operation.name, library_s, cli_s, rest_s, dashboard_s)
        if operation.name == "optimize":
            report_url = server.url + page.locator("#report").get_attribute("src")
            for name, url in (("open the report", report_url), ("open the job list", server.url)):
                yield InterfaceTimes(name, dashboard_s=measure_duration_s(page.goto, url))
    server.delete_all_resources()


def _format_model_label(model_path: Path) -> str:
    name = model_path.parent.name if model_path.stem == "model" else model_path.stem
    return f"{name}, {model_path.stat().st_size / 1e6:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+", metavar="MODEL SAMPLES")
    paths = [path.resolve() for path in parser.parse_args().paths]
    if len(paths) % 2:
        parser.error(f"expected pairs of a model and a samples directory, got {len(paths)} paths")
    with (
        start_backend("local") as backend,
        harness.Server(backend, workers=2) as server,
        driving.launch_chromium() as browser,
    ):
        server.wait_for_log(TWO_WORKERS_READY_PATTERN)
        print("| model | operation | library | CLI | REST | dashboard |")
        print("|---|---|---|---|---|---|")
        for model_path, samples_directory in batched(paths, 2, strict=True):
            label = _format_model_label(model_path)
            for operation in create_operations(model_path, samples_directory, backend.directory):
                for name, *durations_s in measure_operation(operation, server, browser):
                    cells = [f"{value_s:.2f} s" if value_s else "" for value_s in durations_s]
                    print("|", " | ".join([label, name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
