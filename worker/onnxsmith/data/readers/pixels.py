"""Decodes an image file at its full bit depth, with EXIF orientation applied and alpha removed."""

import struct
import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onnxsmith.common import limits
from onnxsmith.common.errors import ErrorCode, InputError
from onnxsmith.data.readers.raw_sample import SampleFile, create_samples_error

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

UINT16_MAX = 65535
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")
_BT601_LUMA = (0.299, 0.587, 0.114)
# Three float32 channels.
_BYTES_PER_PIXEL = 12


class _LowByteMode(NamedTuple):
    # A raw mode with the same pixel size.
    raw_mode: str
    # The channels in which `raw_mode` returns the low bytes.
    channels: list[int]


# Pillow decodes only the high bytes of a multichannel 16-bit PNG, so it is decoded twice.
_LOW_BYTE_MODES = {
    "RGB;16B": _LowByteMode("RGB;16L", [0, 1, 2]),
    "RGBA;16B": _LowByteMode("RGBA;16L", [0, 1, 2, 3]),
    "LA;16B": _LowByteMode("RGBA", [1, 1, 1, 3]),
}


def decode_pixels(file: SampleFile, *, is_grayscale: bool) -> np.ndarray:
    """Return uint8 or uint16 pixels of shape [height, width, 1 if `is_grayscale` else 3]."""
    from PIL import Image

    try:
        # Pillow warns of large images and invalid metadata. The size is checked before decoding.
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(file.path, "r", _FORMATS) as image_file,
        ):
            check_image_size(file, image_file.size)
            # The additional frames of a camera's JPEG (MPO) are previews and depth maps.
            if image_file.format != "MPO" and getattr(image_file, "is_animated", False):
                message = f"'{file.name}' is an animation; expected a single image."
                raise create_samples_error(message, "Save each frame as a separate file.")
            pixels = _decode_channels(file, image_file, is_grayscale=is_grayscale)
    except Image.DecompressionBombError:
        message = f"'{file.name}' declares more pixels than can be decoded safely."
        raise InputError(ErrorCode.OVER_LIMIT, message, "Downscale the image.") from None
    except OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, struct.error:
        message = f"'{file.name}' is corrupt, or is not a JPEG, PNG, WebP or BMP image."
        hint = "Convert it to one of those formats, or remove it."
        raise create_samples_error(message, hint) from None
    if pixels.shape[-1] == 4:
        pixels = _composite_on_white(file, pixels)
    if is_grayscale and pixels.shape[-1] == 3:
        luma = (pixels @ _BT601_LUMA).round()
        pixels = luma.astype(pixels.dtype)[..., None]
    return pixels


def check_image_size(file: SampleFile, size: tuple[int, int]) -> None:
    """Check `size`, a width and a height, against the sample size limit."""
    width, height = size
    subject = f"'{file.name}', at {width} by {height} pixels, requires"
    limits.SAMPLE_SIZE.check_amount(width * height * _BYTES_PER_PIXEL, subject)


def _decode_channels(file: SampleFile, image_file: ImageFile, *, is_grayscale: bool) -> np.ndarray:
    """Return grayscale, RGB or RGBA channels."""
    from PIL import Image, ImageOps

    raw_mode = str(image_file.tile[0].args) if image_file.format == "PNG" else ""
    image = ImageOps.exif_transpose(image_file)
    if low_byte_mode := _LOW_BYTE_MODES.get(raw_mode):
        with Image.open(file.path) as low_byte_file:
            low_byte_file.tile = [
                tile._replace(args=low_byte_mode.raw_mode) for tile in low_byte_file.tile
            ]
            low_byte_image = ImageOps.exif_transpose(low_byte_file)
            low_bytes = np.asarray(low_byte_image)[..., low_byte_mode.channels]
        pixels = np.asarray(image, np.uint16) << 8 | low_bytes
    elif image.mode.startswith("I"):  # 16-bit grayscale
        channel = np.asarray(image, np.uint16)
        pixels = np.dstack([channel, channel, channel])
    else:
        mode = "L" if is_grayscale else "RGB"
        if image.has_transparency_data:
            mode = "RGBA"
        pixels = np.asarray(image.convert(mode))
        return np.atleast_3d(pixels)
    transparent_color = image.info.get("transparency")
    if transparent_color is not None:
        is_opaque = (pixels != transparent_color).any(-1)
        alpha = is_opaque * np.uint16(UINT16_MAX)
        pixels = np.dstack([pixels, alpha])
    return np.asarray(pixels)


def _composite_on_white(file: SampleFile, pixels: np.ndarray) -> np.ndarray:
    white = np.iinfo(pixels.dtype).max
    colors = pixels[..., :3]
    alpha = pixels[..., 3:]
    if alpha.min() == white:
        return colors
    opacity = alpha / np.float32(white)
    composite = (white - (white - colors) * opacity).round().astype(pixels.dtype)
    if composite.min() == white and (pixels != pixels[0, 0]).any():
        message = f"'{file.name}' is transparent, and blank on a white background."
        hint = "Save it without alpha, on the background used in production."
        raise create_samples_error(message, hint)
    return np.asarray(composite)
