import numpy as np
import pytest
from PIL import Image

from worker.assertions import raises_input_error
from worker.data.datasets import NCHW_INPUT, PIXELS, convert_to_nchw, write_16_bit_png

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]
NORMALIZATION = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}


def normalize_pixels(pixels):
    return convert_to_nchw((pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD)


@pytest.mark.parametrize("name", ["a.PNG", "a.WebP", "a.bmp"])
def test_read_image_applies_mean_and_std(load_image, name):
    actual = load_image(PIXELS, images=NORMALIZATION, name=name, lossless=True)
    np.testing.assert_array_equal(actual, normalize_pixels(PIXELS), strict=True)


def test_read_image_matches_input_layout_rank_and_dtype(load_image):
    nhwc_array = load_image(PIXELS, "uint8[1,6,8,3] x", images=None)
    np.testing.assert_array_equal(nhwc_array, PIXELS[None], strict=True)
    chw_array = load_image(PIXELS, "float[3,H,W] x")
    np.testing.assert_array_equal(chw_array, convert_to_nchw(PIXELS)[0])


def test_read_image_converts_to_bgr(load_image):
    actual = load_image(PIXELS, images={"preset": "raw", "color": "BGR"})
    np.testing.assert_array_equal(actual, convert_to_nchw(PIXELS[..., ::-1]))


def test_read_image_converts_to_grayscale_for_one_channel(load_image):
    expected = np.asarray(Image.fromarray(PIXELS).convert("L"))
    np.testing.assert_array_equal(load_image(PIXELS, "float[1,1,6,8] x")[0, 0], expected)


@pytest.mark.parametrize("images", ["ImageNet", NORMALIZATION | {"resize": 256}])
def test_read_image_resizes_shorter_side_and_crops_center(load_image, images):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8))
    center_crop = image.resize((341, 256), Image.Resampling.BILINEAR).crop((58, 16, 282, 240))
    actual = load_image(image, "float[N,3,224,224] x", images)
    np.testing.assert_array_equal(actual, normalize_pixels(np.asarray(center_crop)))


def test_read_image_keeps_aspect_ratio_with_letterbox(load_image):
    padded_pixels = np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)], constant_values=114)
    actual = load_image(PIXELS, "float[1,3,8,8] x", "yolo")
    np.testing.assert_array_equal(actual, convert_to_nchw(padded_pixels / 255))


def test_read_image_sizes_dynamic_axes_from_aspect_ratio_or_spec(load_image):
    assert load_image(PIXELS, "float[1,3,12,W] x").shape == (1, 3, 12, 16)
    images = {"preset": "raw", "size": [4, 5]}
    assert load_image(PIXELS, "float[1,3,H,W] x", images).shape == (1, 3, 4, 5)


@pytest.mark.parametrize(
    ("inputs", "images", "code", "fragments"),
    [
        (NCHW_INPUT, None, "preprocessing_needed", ["'imagenet'", "'mean'"]),
        ("float[A,B,C,D] x", "raw", "preprocessing_needed", ["images.layout"]),
        ("float[N,48] x", "raw", "sample_shape", ["float32 [N, 48]"]),
        ("float[1,1,6,8] x", "imagenet", "bad_spec", ["'x'", "grayscale"]),
        ("uint8[1,3,6,8] x", "unit", "sample_type", ["uint8"]),
        (NCHW_INPUT, {"preset": "raw", "size": 5}, "sample_shape", ["[1, 3, 5, 5]"]),
    ],
)
def test_read_image_rejects_missing_or_incompatible_options(
    load_image, inputs, images, code, fragments
):
    with raises_input_error(code, *fragments):
        load_image(PIXELS, inputs, images)


@pytest.mark.parametrize(
    ("inputs", "images"), [("float[1,3,8,8] x", "yolo"), ("uint8[1,3,6,8] x", None)]
)
def test_read_image_is_independent_of_bit_depth_with_preset(
    load_samples, load_image, samples_directory, inputs, images
):
    expected = load_image(PIXELS, inputs, images)
    write_16_bit_png(samples_directory / "a.png", PIXELS.astype(int) * 257)
    [sample] = load_samples(samples_directory, inputs, images=images)
    np.testing.assert_allclose(sample.load_inputs()["x"], expected, rtol=1e-6)


def test_read_image_rejects_scale_that_mismatches_bit_depth(
    load_samples, load_image, samples_directory
):
    write_16_bit_png(samples_directory / "b.png", PIXELS)
    with raises_input_error("bad_spec", "'b.png'"):
        load_samples(samples_directory, NCHW_INPUT, images={"scale": "1/255"})
    with raises_input_error("bad_samples", "'a.png'", "'b.png'"):
        load_image(PIXELS, images={"scale": "1/65535"})
