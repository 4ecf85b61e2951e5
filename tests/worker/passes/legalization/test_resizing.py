"""Legalization of Resize."""

from hypothesis import given
from hypothesis import strategies as st

from worker.targets.helpers import PROPERTY_TEST_SETTINGS, compute_cpu_error, make_image_model

SCALE_STRATEGY = st.sampled_from([0.5, 0.7, 1, 1.1, 1.5, 1.6, 2])


@PROPERTY_TEST_SETTINGS
@given(
    mode=st.sampled_from(
        ['mode="linear"', 'mode="nearest"', 'nearest_mode="floor"', 'nearest_mode="ceil"']
    ),
    coordinate_mode=st.sampled_from(["half_pixel", "asymmetric", "align_corners"]),
    scales=st.tuples(SCALE_STRATEGY, SCALE_STRATEGY),
)
def test_resize_by_gather_preserves_outputs(legalize, mode, coordinate_mode, scales):
    original = make_image_model(
        f'y = Resize<{mode}, coordinate_transformation_mode="{coordinate_mode}">(x, , scales)',
        scales=[1.0, 1.0, *scales],
    )
    assert compute_cpu_error(original, legalize(original, "qnn")) < 1e-5
