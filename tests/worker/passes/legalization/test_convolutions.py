"""Legalization of convolutions."""

from worker.targets.helpers import make_image_model


def test_explicit_kernel_shape_sets_attribute_from_weight(legalize):
    legalized = legalize(make_image_model("y = Conv(x, w)", w=(4, 4, 3, 1)), "webgpu")
    (attribute,) = legalized.graph.node[0].attribute
    assert (attribute.name, attribute.ints) == ("kernel_shape", [3, 1])
