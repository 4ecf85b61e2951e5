"""A typed client for the REST API."""

from onnxsmith_service.client.client import Client
from onnxsmith_service.client.transfer import OnTransfer, Transfer

__all__ = ["Client", "OnTransfer", "Transfer"]
