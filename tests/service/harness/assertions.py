"""Assertions on HTTP responses, command results and output models."""

import numpy as np
import onnx
import onnxruntime

from service.harness.inputs import WEIGHTS


def get_accepted_job_id(response):
    """Assert that `response` is HTTP 202, and return the id of the job that it describes."""
    assert response.status_code == 202, response.text
    return response.json()["id"]


def assert_problem(response, expected_status):
    """Assert that `response` is a complete RFC 9457 problem document, and return that."""
    assert response.status_code == expected_status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert problem["status"] == expected_status
    assert all(problem[field] for field in ("type", "title", "detail", "code", "hint"))
    return problem


def assert_command_failed(result, expected_exit_status, expected_text):
    """Assert that a command printed `expected_text` and a hint, and no traceback."""
    assert result.returncode == expected_exit_status, result.stderr
    assert expected_text in result.stderr
    assert "hint: " in result.stderr
    assert "Traceback" not in result.stderr


def assert_is_optimized_tiny(serialized_model):
    """Assert that the model is numerically equivalent to the tiny model, without its Identity."""
    nodes = onnx.load_from_string(serialized_model).graph.node
    assert "Identity" not in [node.op_type for node in nodes]
    x = np.random.default_rng(1).normal(size=(3, 32)).astype(np.float32)
    (y,) = onnxruntime.InferenceSession(serialized_model).run(None, {"x": x})
    np.testing.assert_allclose(y, np.maximum(x @ WEIGHTS, 0), atol=1e-4)
