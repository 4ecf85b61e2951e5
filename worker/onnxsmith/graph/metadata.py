"""Typed keys for the `meta` store of nodes, values, graphs and tensors.

`meta` is copied by `clone` and never serialized. This module declares the keys that several
packages share. Other keys are declared beside their type or their only user, such as
`symbolic_dims.DIMS`.
"""

from typing import Any, Protocol, overload


class HasMetadata(Protocol):
    """An onnx-ir object with a `meta` store."""

    @property
    def meta(self) -> Any: ...


class MetadataKey[T]:
    """A key of the `meta` store whose value has type `T`.

    The methods use the store's underlying dict, since its `UserDict` interface is much slower.
    """

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    @overload
    def get(self, owner: HasMetadata) -> T | None: ...
    @overload
    def get(self, owner: HasMetadata, default: T) -> T: ...
    def get(self, owner: HasMetadata, default: T | None = None) -> T | None:
        """Return the value stored on `owner`, or `default` if there is none."""
        return owner.meta.data.get(self.name, default)  # type: ignore[no-any-return]

    def require(self, owner: HasMetadata) -> T:
        """Return the value stored on `owner`. Raises `KeyError` if there is none."""
        return owner.meta.data[self.name]  # type: ignore[no-any-return]

    def set(self, owner: HasMetadata, value: T) -> None:
        owner.meta.data[self.name] = value

    def has(self, owner: HasMetadata) -> bool:
        return self.name in owner.meta.data


# On a node: the names of the original model's nodes that it computes. `get_origins` reads it.
ORIGINS = MetadataKey[tuple[str, ...]]("origins")
# On a node added by a precision conversion: the name of the node that it helps to replace.
REPLACED_NODE_NAME = MetadataKey[str | None]("replaced_node_name")
# On a subgraph: the label that identifies it in branch coverage.
BRANCH_LABEL = MetadataKey[str]("branch")
# On the main graph: whether map types or sparse tensors were encoded so that onnx-ir loads them.
HAS_ENCODED_TYPES = MetadataKey[bool]("has_encoded_types")
