"""Install the committed project by each supported method, and run a job on each installation.

Requires uv on PATH.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx
from service_common import harness

_INSTALL_METHODS = ("make", "wheel", "git", "dockerfile")
# `make serve` installs the project before it starts the server.
_STARTUP_TIMEOUT_S = 900


class ServeCommand(NamedTuple):
    arguments: list[str]
    environment_variables: dict[str, str]


def run_shell(script: str, directory: Path) -> None:
    subprocess.run(script, shell=True, check=True, cwd=directory, stdout=subprocess.DEVNULL)


def install_project(method: str, directory: Path) -> ServeCommand:
    run_shell(f"git clone -q {shlex.quote(str(harness.REPOSITORY_ROOT))} source", directory)
    if method == "make":
        return ServeCommand(["make", "-C", "source", "serve"], {})
    if method == "dockerfile":
        return _emulate_docker_build(directory)
    if method == "wheel":
        run_shell("uv build --quiet --wheel --out-dir . source", directory)
        requirement = next(directory.glob("*.whl")).name
    else:
        requirement = f"git+{(directory / 'source').as_uri()}"
    readme = (directory / "source/README.md").read_text()
    install_command = re.search(r"^(uv tool install .*) \.$", readme, re.MULTILINE)[1]
    tool_directories = "UV_TOOL_DIR=tools UV_TOOL_BIN_DIR=bin"
    run_shell(f"{tool_directories} {install_command} {shlex.quote(requirement)}", directory)
    run_shell("rm -rf source", directory)
    return ServeCommand(["bin/onnxsmith", "serve"], {})


def _emulate_docker_build(directory: Path) -> ServeCommand:
    """Run the Dockerfile's install step without a container, with its paths under `directory`."""
    dockerfile = (directory / "source/Dockerfile").read_text().replace("\\\n", "")
    dockerfile = dockerfile.replace("/opt/onnxsmith", f"{directory}/env")
    dockerfile = dockerfile.replace("=/data", f"={directory}/data")
    # The first occurrence of each instruction.
    instructions = dict(reversed(re.findall(r"^([A-Z]+) (.*)", dockerfile, re.MULTILINE)))
    search_path = shlex.quote(f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    script = f"export {instructions['ARG']} PATH={search_path}; {instructions['RUN']}"
    run_shell(script, directory / "source")
    run_shell("rm -rf source", directory)
    assignments = os.path.expandvars(instructions["ENV"]).split()
    return ServeCommand(
        json.loads(instructions["ENTRYPOINT"]) + json.loads(instructions["CMD"]),
        dict(assignment.split("=") for assignment in assignments),
    )


def check_installation(method: str, directory: Path) -> None:
    command = install_project(method, directory)
    variables = command.environment_variables | {"ONNXSMITH_PORT": 0}
    environment = harness.create_environment(**variables)
    log_path = directory / "log"
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            command.arguments, cwd=directory, env=environment, stdout=log_file, stderr=log_file
        )

    def match_startup_line() -> re.Match[str] | None:
        assert process.poll() is None, log_path.read_text()
        return re.search(r"Serving on http://\S+:(\d+) ", log_path.read_text())

    try:
        port = harness.wait_until(match_startup_line, _STARTUP_TIMEOUT_S)[1]
        api_key_match = re.search(r"osk_\S+", log_path.read_text())
        assert bool(api_key_match) == (method == "dockerfile")
        headers = {"authorization": f"Bearer {api_key_match[0]}"} if api_key_match else {}
        run_smoke_test(f"http://127.0.0.1:{port}", headers)
    finally:
        process.terminate()
        process.wait()
    assert "Traceback" not in log_path.read_text()


def run_smoke_test(url: str, headers: dict[str, str]) -> None:
    """Run a job, then request the main pages and every local URL that they refer to."""
    with httpx.Client(base_url=url, headers=headers, timeout=200, trust_env=False) as client:
        files = {"model": ("tiny.onnx", harness.make_tiny_model())}
        job_id = client.post("/v1/jobs?wait=180", files=files).raise_for_status().json()["id"]
        harness.assert_is_optimized_tiny(client.get(f"/v1/jobs/{job_id}/model").content)
        for path in ("/", f"/jobs/{job_id}", f"/v1/jobs/{job_id}/report.html", "/docs", "/readyz"):
            text = client.get(path).raise_for_status().text
            for link in set(re.findall(r'(?:src|href)="(/[^"]*)"', text)):
                client.get(link, follow_redirects=True).raise_for_status()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_INSTALL_METHODS)
    selected_method = parser.parse_args().only
    for method in [selected_method] if selected_method else _INSTALL_METHODS:
        with TemporaryDirectory(prefix="onnxsmith-install-") as directory:
            check_installation(method, Path(directory))
        print(f"{method}: installed, ran a job and served its pages", flush=True)


if __name__ == "__main__":
    main()
