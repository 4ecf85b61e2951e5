"""HTTP requests, with retries and the conversion of error responses to exceptions."""

import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

import httpx

from onnxsmith.common.errors import ErrorCode, InputError, OnnxsmithError
from onnxsmith_service.common.errors import ServiceErrorCode, get_first_line

_RETRYABLE_STATUSES = frozenset(
    {
        HTTPStatus.REQUEST_TIMEOUT,
        HTTPStatus.TOO_MANY_REQUESTS,
        HTTPStatus.BAD_GATEWAY,
        HTTPStatus.SERVICE_UNAVAILABLE,
        HTTPStatus.GATEWAY_TIMEOUT,
    }
)
_PROBLEM_CONTENT_TYPE = "application/problem+json"
_REQUEST_TIMEOUT = httpx.Timeout(120, connect=10)
# Until the server has responded once, a wrong URL is more likely than a restart.
_INITIAL_RETRY_TIMEOUT_S = 3
_MIN_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 5
_MAX_JITTER_FACTOR = 1.3


class TransientError(OnnxsmithError):
    """A failure that a retry may resolve."""


class Transport:
    """A connection pool for one server."""

    def __init__(self, url: str, api_key: str, retry_timeout_s: float) -> None:
        if not re.fullmatch(r"[!-~]*", api_key):
            raise InputError(
                ServiceErrorCode.UNAUTHORIZED,
                "The API key contains whitespace or characters outside printable ASCII.",
                "Copy the key again. It starts with 'osk_'.",
            )
        self._http = httpx.Client(
            base_url=_parse_server_url(url),
            headers={"authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=_REQUEST_TIMEOUT,
        )
        self._retry_timeout_s = retry_timeout_s
        self._has_responded = False
        # Messages use this instead of the URL, which may contain a password.
        self._host = self._http.base_url.netloc.decode()

    def close(self) -> None:
        self._http.close()

    def send_with_retries(self, method: str, path: str, **request_options: Any) -> bytes:
        """Send an idempotent request and return the response body."""
        return self.call_with_retries(lambda: self.send_request(method, path, **request_options))

    def send_request(self, method: str, path: str, **request_options: Any) -> bytes:
        """Send a request once and return the response body."""
        with self.open_stream(method, path, **request_options) as response:
            return response.read()

    @contextmanager
    def open_stream(
        self, method: str, path: str, **request_options: Any
    ) -> Iterator[httpx.Response]:
        """Send a request once and yield the successful response, with its body unread."""
        try:
            with self._http.stream(method, path, **request_options) as response:
                self._has_responded = True
                # A proxy's login page has status 200, so check the content type too.
                is_html = "html" in response.headers.get("content-type", "")
                if not response.is_success or (is_html and not path.endswith(".html")):
                    raise self._create_response_error(response)
                yield response
        except httpx.TransportError as error:
            cause = get_first_line(error).rstrip(".")
            raise TransientError(
                "unreachable",
                f"The server at {self._host} cannot be reached: {cause}.",
                "Check the server URL, and that 'onnxsmith serve' is running there.",
            ) from None

    def call_with_retries[Result](self, operation: Callable[[], Result]) -> Result:
        """Call `operation`, retrying after a `TransientError` with exponential backoff.

        The retry timeout counts from the first failure, so a long upload does not consume it.
        """
        first_failure_at = None
        backoff_s = _MIN_BACKOFF_S
        while True:
            try:
                return operation()
            except TransientError:
                now = time.monotonic()
                if first_failure_at is None:
                    first_failure_at = now
                remaining_s = first_failure_at + self._get_retry_timeout_s() - now
                if remaining_s <= 0:
                    raise
            jitter_factor = random.uniform(1, _MAX_JITTER_FACTOR)
            time.sleep(min(remaining_s, backoff_s * jitter_factor))
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    def _get_retry_timeout_s(self) -> float:
        if self._has_responded:
            return self._retry_timeout_s
        return min(self._retry_timeout_s, _INITIAL_RETRY_TIMEOUT_S)

    def _create_response_error(self, response: httpx.Response) -> OnnxsmithError:
        status = response.status_code
        error_class = _get_error_class(status)
        content_type = response.headers.get("content-type")
        if content_type == _PROBLEM_CONTENT_TYPE:
            response.read()
            problem = response.json()
            if {"code", "detail", "hint"} <= problem.keys():
                hint = problem["hint"]
                if status == HTTPStatus.UNAUTHORIZED:
                    hint = "Set ONNXSMITH_API_KEY to a valid key."
                return error_class(problem["code"], problem["detail"], hint)

        request = response.request
        message = (
            f"{request.method} {self._host}{request.url.path} returned HTTP {status} with "
            f"Content-Type {content_type!r}; expected a response of the onnxsmith API "
            f"(JSON, or {_PROBLEM_CONTENT_TYPE} for an error)."
        )
        hint = "Check the server URL, and the limits of any proxy in front of the server."
        if location := response.headers.get("location"):
            hint = f"The response redirects to {location}. Use the server's final URL."
        return error_class("bad_answer", message, hint)


def _get_error_class(status: int) -> type[OnnxsmithError]:
    if status in _RETRYABLE_STATUSES:
        return TransientError
    if status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return InputError
    return OnnxsmithError


def _parse_server_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    # The value is omitted, because it may contain a password.
    raise InputError(
        ErrorCode.BAD_SETTING,
        "The server URL is not an http or https URL with a host.",
        "Include the scheme, as in http://127.0.0.1:8000.",
    )
