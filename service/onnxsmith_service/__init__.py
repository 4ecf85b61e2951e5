"""The onnxsmith web service: API, dashboard, job queue, client and command line."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxsmith_service.client import Client

__all__ = ["Client"]


def __getattr__(name: str) -> Any:
    # Imported lazily, because every process imports this package and few need the client.
    if name != "Client":
        raise AttributeError(f"module 'onnxsmith_service' has no attribute {name!r}")
    from onnxsmith_service.client import Client

    return Client
