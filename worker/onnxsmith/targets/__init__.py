"""Capabilities of each deployment target, and the node placement that they predict."""

from onnxsmith.schemas import registry
from onnxsmith.targets.base import Target

__all__ = ["Target", "get_target", "list_targets"]


def get_target(name: str) -> Target:
    """Import and return the target that is registered as `name`."""
    target: Target = registry.TARGETS[name].load_implementation()
    return target


def list_targets() -> list[Target]:
    """Return every registered target, in registry order."""
    return [get_target(name) for name in registry.TARGETS]
