"""Receive onnxsmith's webhooks, and download the results of each job that succeeded.

    ONNXSMITH_SERVER=https://... ONNXSMITH_WEBHOOK_SECRET=whsec_... python webhook_receiver.py 9000

The server listens on loopback. To receive webhooks from another machine, put it behind a TLS proxy.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from standardwebhooks import Webhook, WebhookVerificationError

from onnxsmith import OnnxsmithError
from onnxsmith_service import Client

MAX_BODY_BYTES = 4_000_000
verifier = Webhook(os.environ["ONNXSMITH_WEBHOOK_SECRET"])
# A delivery times out after 15 s, so downloads run in the background.
download_executor = ThreadPoolExecutor(1)


def download_results(job_id: str) -> None:
    output_directory = Path("results", job_id)
    if (output_directory / "report.json").exists():  # An event can be delivered twice.
        return
    try:
        with Client() as client:
            client.download(job_id, output_directory)
        print(f"Downloaded {job_id} to {output_directory}", flush=True)
    except OnnxsmithError as error:
        print(f"Failed to download {job_id}: {error}", flush=True)


class WebhookHandler(BaseHTTPRequestHandler):
    timeout = 10

    def do_POST(self) -> None:
        try:
            content_length = int(self.headers.get("content-length", 0))
            body = self.rfile.read(content_length) if 0 < content_length <= MAX_BODY_BYTES else b""
            event = verifier.verify(body, dict(self.headers))
        except WebhookVerificationError, ValueError:
            self.send_error(HTTPStatus.UNAUTHORIZED)
            return
        if event["type"] == "job.succeeded":
            download_executor.submit(download_results, event["data"]["id"])
        self.send_response(HTTPStatus.NO_CONTENT)
        self.end_headers()


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", int(sys.argv[1])), WebhookHandler)
    print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
