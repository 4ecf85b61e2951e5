"""An invalid submission is rejected with its cause, and leaves no job or blob."""

import socket
from typing import NamedTuple

import pytest

from service.harness import assert_problem, wait_until

MODEL_PART = ("model", ("m.onnx", b"x"))
MULTIPART_HEADERS = {"content-type": "multipart/form-data; boundary=b"}
UNTERMINATED_PART = b'--b\r\nContent-Disposition: form-data; name="model"; filename="m"\r\n\r\nabc'


class InvalidSubmission(NamedTuple):
    request_options: dict
    expected_status: int
    expected_text: str


def make_text_part(name, text):
    return (name, (None, text))


def make_form(*parts):
    return {"files": list(parts)}


INVALID_SUBMISSIONS = {
    "misspelled spec field": InvalidSubmission(
        make_form(MODEL_PART, make_text_part("spec", "precison: fp16")), 422, "'precision'"
    ),
    "binary spec": InvalidSubmission(
        make_form(MODEL_PART, ("spec", ("s", b"\x80\x00"))), 422, "not text"
    ),
    "duplicate spec": InvalidSubmission(
        make_form(make_text_part("spec", "{}"), make_text_part("spec", "{}"), MODEL_PART),
        422,
        "two 'spec'",
    ),
    "spec over size limit": InvalidSubmission(
        make_form(MODEL_PART, ("spec", ("s", bytes(2**21)))), 413, "1 MB"
    ),
    "time limit over job timeout": InvalidSubmission(
        make_form(MODEL_PART, make_text_part("spec", "time_limit_s: 99999")), 422, "3600 s"
    ),
    "spec field as part": InvalidSubmission(
        make_form(MODEL_PART, make_text_part("precision", "int8")), 422, "inside the 'spec'"
    ),
    "spec field in query": InvalidSubmission(
        make_form(MODEL_PART) | {"params": {"target": "cpu"}}, 422, "'target'"
    ),
    "misspelled part name": InvalidSubmission(
        make_form(MODEL_PART, ("sample", ("s", b"x"))), 422, "'samples'"
    ),
    "missing model": InvalidSubmission(make_form(("samples", ("s", b"x"))), 422, "no 'model'"),
    "model as text part": InvalidSubmission(
        make_form(make_text_part("model", "m.onnx")), 422, "model=@"
    ),
    "duplicate file name": InvalidSubmission(make_form(MODEL_PART, MODEL_PART), 422, "'m.onnx'"),
    "file name used as directory": InvalidSubmission(
        make_form(MODEL_PART, ("model", ("m.onnx/w", b"x"))), 422, "'m.onnx'"
    ),
    "file name over length limit": InvalidSubmission(
        make_form(("model", ("n" * 300, b"x"))), 422, "too long"
    ),
    "file count over limit": InvalidSubmission(
        make_form(*[("model", (str(index), b"x")) for index in range(121)]), 413, "120 files"
    ),
    "missing boundary": InvalidSubmission(
        {"headers": {"content-type": "multipart/form-data"}}, 400, "no boundary"
    ),
    "malformed part header": InvalidSubmission(
        {"headers": MULTIPART_HEADERS, "content": b"--b\r\n: \r\n"}, 400, "parsed"
    ),
    "truncated body": InvalidSubmission(
        {"headers": MULTIPART_HEADERS, "content": UNTERMINATED_PART}, 400, "ends before"
    ),
    "raw body": InvalidSubmission({"content": b"x"}, 415, "curl -F"),
    "malformed json": InvalidSubmission(
        {"headers": {"content-type": "application/json"}, "content": b"{"}, 422, "JSON"
    ),
    "unknown json field": InvalidSubmission(
        {"json": {"model_id": "a", "sample": "b"}}, 422, "'sample'"
    ),
    "label without value": InvalidSubmission(
        make_form(MODEL_PART, make_text_part("labels", "main")), 422, "main=VALUE"
    ),
    "newline in job name": InvalidSubmission(
        make_form(MODEL_PART, make_text_part("name", "a\nb")), 422, "'name'"
    ),
    "unknown baseline": InvalidSubmission(
        make_form(MODEL_PART, make_text_part("baseline", "branch=x")), 422, "no baseline"
    ),
    "malformed baseline": InvalidSubmission(
        make_form(MODEL_PART, make_text_part("baseline", "{")), 422, "'baseline'"
    ),
    "unknown upload": InvalidSubmission({"json": {"model_id": "absent"}}, 404, "'absent'"),
}


@pytest.mark.local
@pytest.mark.parametrize("case_name", INVALID_SUBMISSIONS)
def test_submission_is_rejected_when_invalid(server, case_name):
    case = INVALID_SUBMISSIONS[case_name]
    response = server.http.post("/v1/jobs", **case.request_options)
    problem = assert_problem(response, case.expected_status)
    assert case.expected_text in f"{problem['detail']} {problem['hint']}"
    assert server.list_blobs() == []
    assert server.list_items("/v1/jobs") == []


@pytest.mark.local
@pytest.mark.parametrize("has_content_length", [True, False])
def test_upload_is_rejected_when_over_size_limit(server, has_content_length):
    chunks = [UNTERMINATED_PART, *[bytes(1_000_000)] * 31, b"\r\n--b--\r\n"]
    content = b"".join(chunks) if has_content_length else iter(chunks)
    response = server.http.post("/v1/jobs", headers=MULTIPART_HEADERS, content=content)
    assert "30 MB" in assert_problem(response, 413)["detail"]
    assert server.list_blobs() == []


def test_upload_leaves_no_blob_when_client_disconnects(server):
    request_head = (
        b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 25000000\r\n"
        b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    )
    part_head = b'--b\r\nContent-Disposition: form-data; name="model"; filename="%s"\r\n\r\n'
    complete_part = part_head % b"a" + b"content\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(request_head + complete_part + part_head % b"b")
        connection.sendall(bytes(12_000_000))
        wait_until(server.list_blobs)
    wait_until(lambda: server.list_blobs() == [])
    assert server.list_items("/v1/jobs") == []
