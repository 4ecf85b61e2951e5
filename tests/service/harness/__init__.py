"""Starts real servers and workers, and builds their inputs. The benchmarks use it too."""

from service.harness.assertions import (
    assert_command_failed,
    assert_is_optimized_tiny,
    assert_problem,
    get_accepted_job_id,
)
from service.harness.environment import REPOSITORY_ROOT, create_environment, skip_unless_ci
from service.harness.inputs import (
    FAILING_GATE_SPEC,
    INVALID_MODEL,
    UNTIMED_SPEC,
    WEIGHTS,
    encode_npz,
    encode_zip,
    make_allocating_model,
    make_loop_model,
    make_padded_model,
    make_scaled_model,
    make_tiny_model,
    make_tiny_proto,
    make_tiny_sample,
    write_sample_directory,
)
from service.harness.polling import TIMEOUT_S, wait_until
from service.harness.processes import EXECUTABLE_PATH, ServiceProcess, has_exited, run_command
from service.harness.server import API_KEY_PATTERN, Server, create_bearer_headers

__all__ = [
    "API_KEY_PATTERN",
    "EXECUTABLE_PATH",
    "FAILING_GATE_SPEC",
    "INVALID_MODEL",
    "REPOSITORY_ROOT",
    "TIMEOUT_S",
    "UNTIMED_SPEC",
    "WEIGHTS",
    "Server",
    "ServiceProcess",
    "assert_command_failed",
    "assert_is_optimized_tiny",
    "assert_problem",
    "create_bearer_headers",
    "create_environment",
    "encode_npz",
    "encode_zip",
    "get_accepted_job_id",
    "has_exited",
    "make_allocating_model",
    "make_loop_model",
    "make_padded_model",
    "make_scaled_model",
    "make_tiny_model",
    "make_tiny_proto",
    "make_tiny_sample",
    "run_command",
    "skip_unless_ci",
    "wait_until",
    "write_sample_directory",
]
