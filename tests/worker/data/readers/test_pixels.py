import numpy as np
import pytest
from PIL import ExifTags, Image

from onnxsmith.common.errors import InputError
from worker.assertions import raises_input_error
from worker.data.datasets import NCHW_INPUT, PIXELS, convert_to_nchw, write_16_bit_png


def create_rotation_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90 degrees clockwise
    return exif


def test_decode_pixels_applies_exif_orientation(load_image, samples_directory):
    actual = load_image(np.rot90(PIXELS), name="a.JPG", exif=create_rotation_exif())
    expected = np.rot90(Image.open(samples_directory / "a.JPG"), -1)
    np.testing.assert_array_equal(actual, convert_to_nchw(expected))


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "I;16"])
def test_decode_pixels_returns_three_channels_for_every_mode(load_image, mode):
    channel = PIXELS[..., 0]
    if mode == "I;16":
        image = Image.fromarray(channel.astype(np.uint16) * 257)
    else:
        image = Image.fromarray(channel).convert(mode)
    np.testing.assert_array_equal(load_image(image), convert_to_nchw(np.dstack([channel] * 3)))


def test_decode_pixels_rejects_unsupported_format(load_image, samples_directory):
    (samples_directory / "b.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with raises_input_error("bad_samples", "'b.heic'"):
        load_image(PIXELS)


def test_decode_pixels_succeeds_or_names_file_with_corrupt_header(load_samples, samples_directory):
    path = samples_directory / "a.jpg"
    Image.fromarray(PIXELS).save(path, exif=create_rotation_exif())
    data = path.read_bytes()
    sample_counts = set()
    messages = []
    for offset in range(60):
        path.write_bytes(data[:offset] + b"\0" + data[offset + 1 :])
        try:
            sample_counts.add(len(load_samples(samples_directory, NCHW_INPUT, images="raw")))
        except InputError as error:
            messages.append(error.message)
    assert sample_counts == {1}
    assert messages
    assert all(message.startswith("'a.jpg'") for message in messages)


@pytest.mark.parametrize("images", ["unit", {"scale": "1/65535"}])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_decode_pixels_keeps_16_bit_precision(
    load_samples, samples_directory, channel_count, images
):
    pixels = np.random.default_rng(0).integers(0, 65536, (6, 8, channel_count))
    write_16_bit_png(samples_directory / "a.png", pixels)
    colors = pixels / 65535
    if channel_count in (2, 4):  # the last channel is alpha
        colors = 1 - (1 - colors[..., :-1]) * colors[..., -1:]
    expected = convert_to_nchw(np.broadcast_to(colors, (6, 8, 3)))
    [sample] = load_samples(samples_directory, NCHW_INPUT, images=images)
    np.testing.assert_allclose(sample.load_inputs()["x"], expected, atol=1e-5)


def test_decode_pixels_composites_alpha_on_white(load_image):
    alpha = PIXELS[..., :1]
    actual = load_image(np.dstack([np.zeros_like(PIXELS), alpha]))
    np.testing.assert_array_equal(actual, convert_to_nchw(np.repeat(255 - alpha, 3, -1)))


def test_decode_pixels_rejects_image_that_is_blank_on_white(load_image):
    with raises_input_error("bad_samples", "'a.png'"):
        load_image(np.dstack([np.full_like(PIXELS, 255), PIXELS[..., :1]]))


def test_decode_pixels_rejects_animation(load_image):
    with raises_input_error("bad_samples", "'a.png'"):
        load_image(PIXELS, save_all=True, append_images=[Image.fromarray(255 - PIXELS)])
