import json
import signal
import subprocess

import numpy as np
import pytest

from onnxsmith.reporting.output_ownership import REPORT_FILES
from service.backends import find_free_ports
from service.harness import (
    EXECUTABLE_PATH,
    assert_command_failed,
    assert_is_optimized_tiny,
    create_environment,
    encode_npz,
    make_loop_model,
    make_scaled_model,
    run_command,
    wait_until,
    write_sample_directory,
)

pytestmark = pytest.mark.local


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def failing_gate_spec(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text("require: {max_size_mb: 0.00001}")
    return path


def list_visible_names(directory):
    return {path.name for path in directory.glob("[!.]*")}


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def test_optimize_prints_summary_and_writes_results(model, output_directory):
    result = run_command("optimize", model, "--target", "cpu", "--out", output_directory)
    assert result.returncode == 0, result.stderr
    report = read_report(output_directory)
    assert report["spec"]["target"] == "cpu"
    assert result.stdout.splitlines()[0] == report["verdict"][0]
    assert str(output_directory / "model.onnx") in result.stdout
    assert str(output_directory / "report.html") in result.stdout
    assert "%]" in result.stderr
    assert_is_optimized_tiny((output_directory / "model.onnx").read_bytes())


def test_optimize_exits_with_1_when_gate_fails(model, failing_gate_spec, output_directory):
    result = run_command(
        "optimize", model, "--spec", failing_gate_spec, "--out", output_directory, "--json"
    )
    assert_command_failed(result, 1, "error: ")
    document = json.loads(result.stdout)
    assert document["error"].keys() == {"code", "message", "hint"}
    assert document["error"]["code"] == "gate_missed"
    assert document["report"]["status"] == "gate_missed"
    assert list_visible_names(output_directory) == set(REPORT_FILES)


def test_optimize_exits_with_2_when_input_is_invalid(model, tmp_path, output_directory):
    command = ("optimize", "--out", output_directory)
    assert_command_failed(run_command(*command, tmp_path / "absent.onnx"), 2, "absent.onnx")
    assert_command_failed(run_command(*command, model, "--precision", "fp61"), 2, "fp61")


def test_optimize_rejects_server_option_without_server(model, output_directory):
    result = run_command("optimize", model, "--baseline", "a=b", "--out", output_directory)
    assert_command_failed(result, 2, "--baseline")
    assert "--server" in result.stderr


def test_compare_exit_status_depends_on_budget(model, tmp_path, output_directory):
    candidate = tmp_path / "candidate.onnx"
    candidate.write_bytes(make_scaled_model(1.05))
    assert_command_failed(run_command("compare", model, candidate), 1, "budget")

    samples = write_sample_directory(tmp_path / "samples")
    options = ("--precision", "int8", "--samples", samples, "--out", output_directory)
    result = run_command("compare", model, candidate, *options)
    assert result.returncode == 0, result.stderr
    report = read_report(output_directory)
    assert report["status"] == "verified"
    assert result.stdout.splitlines()[0] == report["verdict"][0]
    assert list_visible_names(output_directory) == set(REPORT_FILES)


def test_optimize_on_server_maps_failures_to_exit_statuses(
    server, model, failing_gate_spec, output_directory
):
    command = ("optimize", model, "--out", output_directory, "--server")
    assert_command_failed(run_command(*command, server.url, "--spec", failing_gate_spec), 1, "MB")
    assert (output_directory / "report.xml").exists()

    result = run_command(*command, server.url, "--samples", failing_gate_spec, "--json")
    assert_command_failed(result, 2, "error: ")
    assert json.loads(result.stdout)["error"]["code"] == "bad_samples"

    closed_address = f"127.0.0.1:{find_free_ports(1)[0]}"
    assert_command_failed(run_command(*command, f"http://{closed_address}"), 3, closed_address)


def test_optimize_on_server_cancels_job_on_sigterm(server, model, tmp_path, output_directory):
    model.write_bytes(make_loop_model())
    samples = tmp_path / "a.npz"
    samples.write_bytes(encode_npz(steps=np.array(2**60)))
    command = [EXECUTABLE_PATH, "optimize", model, "--samples", samples, "--out", output_directory]
    environment = create_environment(ONNXSMITH_SERVER=server.url)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        job_line = next(line for line in process.stderr if line.startswith("Job "))
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    job_id = job_line.split()[1]
    wait_until(lambda: server.get_job(job_id)["status"] == "cancelled")


def test_server_commands_submit_nothing_when_user_file_conflicts(server, model, tmp_path):
    (tmp_path / "report.md").write_text("user")
    for command in (("optimize", model), ("compare", model, model)):
        result = run_command(*command, "--out", tmp_path, "--server", server.url, "--json")
        assert result.returncode == 2
        assert json.loads(result.stdout)["error"]["code"] == "bad_output"
    assert server.list_items("/v1/jobs") == []
    assert (tmp_path / "report.md").read_text() == "user"
