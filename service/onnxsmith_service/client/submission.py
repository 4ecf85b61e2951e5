"""Idempotent job submission that uploads only the files that the server lacks."""

import json
from collections.abc import Mapping, Sequence
from uuid import uuid4

from pydantic import BaseModel

from onnxsmith.common.errors import InputError
from onnxsmith_service.client.transfer import OnTransfer, TransferDirection, track_transfer
from onnxsmith_service.client.transport import TransientError, Transport
from onnxsmith_service.client.upload_stream import FormField, UploadStream, encode_multipart
from onnxsmith_service.common.errors import ServiceErrorCode
from onnxsmith_service.schemas.files import UPLOAD_PARTS, compute_upload_id, get_upload_name
from onnxsmith_service.schemas.job import Job

# Uploading less than this is faster than a request that checks whether the server has it.
_MIN_DEDUPLICATION_BYTES = 100_000


def submit_job(
    transport: Transport,
    path: str,
    request: BaseModel,
    streams_by_part: Mapping[str, Sequence[UploadStream]],
    *,
    idempotency_key: str | None,
    on_transfer: OnTransfer | None,
) -> Job:
    """POST `request` and its files to `path`. Retries share one key, so they create one job."""
    key_header = _create_idempotency_header(idempotency_key or uuid4().hex)
    fields = _encode_request_fields(request)
    upload_ids: dict[str, str] = {}
    for part_name, streams in streams_by_part.items():
        upload_kind = UPLOAD_PARTS[part_name].kind
        if upload_kind == "model":
            model_name = get_upload_name([stream.name for stream in streams])
            fields.append(FormField(f"{part_name}_name", model_name))
        if sum(stream.size_bytes for stream in streams) >= _MIN_DEDUPLICATION_BYTES:
            file_metadata = [stream.compute_metadata() for stream in streams]
            upload_ids[part_name] = compute_upload_id(upload_kind, file_metadata)

    def send_submission() -> Job:
        id_fields = []
        missing_parts = dict(streams_by_part)
        for part_name, upload_id in upload_ids.items():
            part = UPLOAD_PARTS[part_name]
            if _is_uploaded(transport, part.kind, upload_id):
                id_fields.append(FormField(part.id_field, upload_id))
                del missing_parts[part_name]

        body = encode_multipart(fields + id_fields, missing_parts)
        chunks = track_transfer(
            body.stream.iter_chunks(),
            TransferDirection.UPLOAD,
            body.stream.size_bytes,
            on_transfer if missing_parts else None,
        )
        try:
            response_body = transport.send_request(
                "POST", path, content=chunks, headers=body.headers | key_header
            )
        except InputError as error:
            if id_fields and error.code == ServiceErrorCode.NOT_FOUND:
                # An upload was deleted after the check. The retry sends its files.
                raise TransientError(*error.args) from None
            raise
        return Job.model_validate_json(response_body)

    return transport.call_with_retries(send_submission)


def _create_idempotency_header(idempotency_key: str) -> dict[str, str]:
    if not (idempotency_key.isascii() and idempotency_key.isprintable()):
        raise InputError(
            ServiceErrorCode.BAD_REQUEST,
            f"idempotency_key={idempotency_key!r} is not printable ASCII.",
            "Use an identifier such as the id of the CI run.",
        )
    return {"idempotency-key": idempotency_key}


def _is_uploaded(transport: Transport, upload_kind: str, upload_id: str) -> bool:
    try:
        transport.send_request("GET", f"/v1/{upload_kind}s/{upload_id}")
    except InputError as error:
        if error.code == ServiceErrorCode.NOT_FOUND:
            return False
        raise
    return True


def _encode_request_fields(request: BaseModel) -> list[FormField]:
    fields = []
    for name, value in request.model_dump(mode="json", exclude_unset=True).items():
        if name == "labels":
            fields += [FormField(name, f"{label}={text}") for label, text in value.items()]
        elif isinstance(value, str):
            fields.append(FormField(name, value))
        else:
            fields.append(FormField(name, json.dumps(value)))
    return fields
