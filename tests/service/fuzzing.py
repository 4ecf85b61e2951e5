"""Runs Schemathesis against a real server, with that server's OpenAPI document."""

import subprocess
import sysconfig
from pathlib import Path

from service.harness import Server, create_environment, make_tiny_sample

# Disables name resolution in the server, so that no generated webhook URL is ever contacted.
_DISABLE_RESOLVER_SCRIPT = """
import socket

original_getaddrinfo = socket.getaddrinfo


def resolve_loopback_only(host, *arguments, **options):
    if host != "127.0.0.1":
        raise socket.gaierror("name resolution is disabled in this test")
    return original_getaddrinfo(host, *arguments, **options)


socket.getaddrinfo = resolve_loopback_only
"""


def fuzz_api(backend, max_examples, phases):
    """Assert that no generated request causes a 5xx response, and return Schemathesis's output."""
    (backend.directory / "sitecustomize.py").write_text(_DISABLE_RESOLVER_SCRIPT)
    with Server(backend, PYTHONPATH=backend.directory) as server:
        server.run_job(samples=make_tiny_sample(0))
        command = [
            Path(sysconfig.get_path("scripts"), "schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--checks=not_a_server_error",
            "--seed=1",
            f"--max-examples={max_examples}",
            "--generation-database=none",
            "--no-color",
            "--suppress-health-check=all",
            f"--phases={phases}",
        ]
        result = subprocess.run(
            command, cwd=backend.directory, env=create_environment(), capture_output=True, text=True
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in server.read_log(), server.read_log()
    return result.stdout
