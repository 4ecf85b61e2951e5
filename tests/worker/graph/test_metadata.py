import onnx_ir as ir
import pytest

from onnxsmith.graph.metadata import MetadataKey

KEY = MetadataKey[int]("example")


def test_metadata_key_reports_missing_value():
    value = ir.val("x")
    assert not KEY.has(value)
    assert KEY.get(value) is None
    assert KEY.get(value, 3) == 3
    with pytest.raises(KeyError):
        KEY.require(value)


def test_metadata_key_value_is_copied_by_clone():
    graph = ir.Graph([], [], nodes=[], name="g")
    KEY.set(graph, 0)
    clone = graph.clone()
    KEY.set(graph, 1)
    assert KEY.has(clone)
    assert KEY.get(clone, 3) == KEY.require(clone) == 0
