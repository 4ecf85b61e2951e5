"""Runs the commands in the README, the docs and the examples against a real server."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from service.harness import (
    EXECUTABLE_PATH,
    REPOSITORY_ROOT,
    TIMEOUT_S,
    assert_is_optimized_tiny,
    create_environment,
    make_tiny_model,
    skip_unless_ci,
    wait_until,
    write_sample_directory,
)

pytestmark = pytest.mark.local

EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"
CODE_BLOCK_PATTERN = re.compile(
    r"(<!-- not run -->\n)?^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE
)
# benchmarks/service_install.py runs these commands.
SETUP_COMMAND_PATTERN = re.compile(
    r"^(make |git clone|cd onnxsmith|pip install|uv tool |docker |onnxsmith (serve|worker)).*\n",
    re.MULTILINE,
)


@pytest.fixture
def run_script(server, tmp_path):
    """A function that runs a script in a directory with a model, its samples and a spec."""
    for program in ("curl", "jq"):
        if not shutil.which(program):
            skip_unless_ci(f"'{program}' is not installed")
    (tmp_path / "model.onnx").write_bytes(make_tiny_model())
    samples_directory = write_sample_directory(tmp_path / "samples")
    shutil.make_archive(tmp_path / "samples", "zip", samples_directory)
    # The tiny model's speedup is noise on a busy machine, and would fail a baseline gate.
    spec_text = (EXAMPLES_DIRECTORY / "spec.yaml").read_text(encoding="utf-8")
    (tmp_path / "spec.yaml").write_text(f"{spec_text}measure_latency: false\n")

    def run_script(script, language="sh", **variables):
        interpreter = [sys.executable] if language == "python" else ["bash", "-euo", "pipefail"]
        script = SETUP_COMMAND_PATTERN.sub("", script).replace("http://127.0.0.1:8000", server.url)
        search_path = os.pathsep.join([str(Path(EXECUTABLE_PATH).parent), os.environ["PATH"]])
        result = subprocess.run(
            [*interpreter, "-c", script],
            cwd=tmp_path,
            env=create_environment(PATH=search_path, **variables),
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT_S,
        )
        assert result.returncode == 0, f"{script}\n{result.stdout}\n{result.stderr}"

    return run_script


def load_example(file_name):
    return yaml.safe_load((EXAMPLES_DIRECTORY / file_name).read_text(encoding="utf-8"))


def assert_main_branch_is_baseline(server):
    branch_job, main_job = server.list_items("/v1/jobs", name="team/detector")
    assert main_job["labels"] == {"branch": "main", "commit": "4f2a"}
    assert main_job["baseline"] is None
    assert branch_job["baseline"]["job_id"] == main_job["id"]
    assert branch_job["labels"]["branch"] != "main"


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/cli.md", "docs/pipelines.md"])
def test_documented_commands_succeed(run_script, page):
    code_blocks = CODE_BLOCK_PATTERN.findall((REPOSITORY_ROOT / page).read_text(encoding="utf-8"))
    assert code_blocks
    for skip_marker, language, script in code_blocks:
        if not skip_marker:
            run_script(script, language)


def test_github_workflow_uses_main_as_baseline_of_pull_request(run_script, server, tmp_path):
    steps = load_example("github-workflow.yml")["jobs"]["optimize"]["steps"]
    scripts = {step.get("name"): step.get("run") for step in steps}
    variables = {
        "ONNXSMITH_SERVER": server.url,
        "GITHUB_REPOSITORY": "team/detector",
        "GITHUB_SHA": "4f2a",
    }
    run_script(scripts["Optimize"], GITHUB_REF_NAME="main", GITHUB_BASE_REF="", **variables)
    run_script(scripts["Optimize"], GITHUB_REF_NAME="7/merge", GITHUB_BASE_REF="main", **variables)
    run_script(scripts["Show the report"], GITHUB_STEP_SUMMARY="summary")
    assert_main_branch_is_baseline(server)
    assert (tmp_path / "summary").read_bytes() == (tmp_path / "optimized/report.md").read_bytes()


def test_gitlab_job_uses_main_as_baseline_of_merge_request(run_script, server, tmp_path):
    ci_job = load_example("gitlab-ci.yml")["optimize"]
    script = "\n".join(ci_job["script"])
    variables = {
        "ONNXSMITH_SERVER": server.url,
        "CI_PROJECT_PATH": "team/detector",
        "CI_COMMIT_SHA": "4f2a",
    }
    run_script(script, CI_COMMIT_BRANCH="main", **variables)
    run_script(script, CI_MERGE_REQUEST_TARGET_BRANCH_NAME="main", **variables)
    assert_main_branch_is_baseline(server)
    junit_path = tmp_path / ci_job["artifacts"]["reports"]["junit"]
    assert "baseline_size" in junit_path.read_text(encoding="utf-8")


def test_example_receiver_downloads_only_when_signature_is_valid(server, exit_stack, tmp_path):
    secret = "whsec_" + "B" * 32
    process = subprocess.Popen(
        [sys.executable, EXAMPLES_DIRECTORY / "webhook_receiver.py", "0"],
        cwd=tmp_path,
        env=create_environment(ONNXSMITH_SERVER=server.url, ONNXSMITH_WEBHOOK_SECRET=secret),
        stdout=subprocess.PIPE,
        text=True,
    )
    exit_stack.enter_context(process)
    exit_stack.callback(process.kill)
    url = process.stdout.readline().split()[-1]
    assert httpx.post(url, json={"type": "job.succeeded"}, trust_env=False).status_code == 401

    job_id = server.submit_job(webhook_url=url, webhook_secret=secret)
    model_path = tmp_path / "results" / job_id / "model.onnx"
    wait_until(model_path.exists)
    assert_is_optimized_tiny(model_path.read_bytes())
