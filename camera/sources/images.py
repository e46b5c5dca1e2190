"""Decodes image files to 8-bit grayscale, and encodes images."""

import io
import warnings
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, ImageOps, UnidentifiedImageError
from PIL import Image as Pillow
from PIL.ImageFile import ImageFile
from pillow_heif import open_heif, register_heif_opener

from camera.errors import InputError
from camera.frame import Frame, Image
from camera.sources.mjpeg import is_mjpeg

_MAX_FRAME_PIXELS = 80_000_000  # of a video or a camera
_MAX_PHOTO_PIXELS = 250_000_000  # phones make up to 200 megapixels
_MAX_SIDE_PX = 32_000  # a narrow image is padded to whole patches, which multiplies its memory
_STRIP_PIXELS = 2**23  # a larger image is converted in strips, which saves copies of all of it
_CACHED_BYTES = 2**18  # a strip of this size stays in the processor's cache
IMAGE_SUFFIXES = frozenset(
    {
        ".avif",
        ".bmp",
        ".heic",
        ".heif",
        ".hif",
        ".jfif",
        ".jpe",
        ".jpeg",
        ".jpg",
        ".pgm",
        ".png",
        ".pnm",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)
_FORMATS = ("BMP", "JPEG", "PNG", "PPM", "TIFF", "WEBP", "AVIF", "HEIF")
_DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    KeyError,
    TypeError,
    RuntimeError,
    Pillow.DecompressionBombError,
)
_JPEG_QUALITY = 85
_FOCAL_35MM_TAG = ExifTags.Base.FocalLengthIn35mmFilm

# `read_frame` has its own size limit, and reports every failure as an InputError.
Pillow.MAX_IMAGE_PIXELS = _MAX_PHOTO_PIXELS
warnings.filterwarnings("ignore", category=Pillow.DecompressionBombWarning)
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


def require_size(
    name: str, width: float, height: float, max_pixels: int = _MAX_FRAME_PIXELS
) -> None:
    """Raises `InputError` if an image of `width` x `height` pixels exceeds the size limits."""
    if width * height > max_pixels or max(width, height) > _MAX_SIDE_PX:
        raise _create_size_error(name, max_pixels)


def _create_size_error(name: str, max_pixels: int) -> InputError:
    limit = f"{max_pixels // 10**6} megapixels, and {_MAX_SIDE_PX:,} pixels a side"
    return InputError(f"{name} is too large: the limit is {limit}")


def is_image(path: Path) -> bool:
    """Returns whether the file has the header of a supported image format, even if it is
    corrupt. An MJPEG dump is a video."""
    try:
        Pillow.open(path, formats=_FORMATS).close()
    except UnidentifiedImageError:
        return False
    except _DECODING_ERRORS:
        pass
    return not is_mjpeg(path)


def read_image(source: Path | bytes, name: str | None = None) -> Image:
    return read_frame(source, name or str(source)).image


def read_frame(source: Path | bytes, name: str, number: int = 0) -> Frame:
    """Decodes a file or its bytes to grayscale, and applies the EXIF orientation.

    The size is checked before decoding. Raises `InputError`, with `name` in its message.
    """
    try:
        stream = io.BytesIO(source) if isinstance(source, bytes) else source
        with Pillow.open(stream, formats=_FORMATS) as file:
            require_size(name, *file.size, _MAX_PHOTO_PIXELS)
            if _is_multi_frame(file) or (file.format == "JPEG" and is_mjpeg(source)):
                raise InputError(f"{name} holds several frames: save them one to a file")
            if _is_16_bit_color(file):
                return Frame(_reduce_bit_depth(_decode_16_bit_gray(source)), name, number)
            if (
                file.format in ("BMP", "PPM")
                and (pixels := _read_uncompressed_gray(file)) is not None
            ):
                return Frame(pixels, name, number)
            if file.format == "HEIF" and file.mode == "RGB":
                pixels = _decode_heif_gray(source)
            else:
                file.draft("L", None)
                ImageOps.exif_transpose(file, in_place=True)
                pixels = _to_gray(file)
            focal_35mm = file.getexif().get_ifd(ExifTags.IFD.Exif).get(_FOCAL_35MM_TAG)
            focal_35mm = focal_35mm if isinstance(focal_35mm, int) and focal_35mm > 0 else None
            return Frame(pixels, name, number, focal_35mm=focal_35mm)
    except Pillow.DecompressionBombError as error:
        raise _create_size_error(name, _MAX_PHOTO_PIXELS) from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is not a {', '.join(_FORMATS)} image, or is damaged") from error
    except _DECODING_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"the image is damaged ({error})"
        raise InputError(f"{name}: {cause}") from error


def convert_array(pixels: NDArray[Any], number: int = 0) -> Frame:
    """Converts grayscale, RGB or RGBA `pixels` as those of a file are converted."""
    pixels = np.asarray(pixels)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if not (is_image and pixels.size and pixels.dtype in (np.uint8, np.uint16)):
        raise InputError(
            f"the array has shape {pixels.shape} and type {pixels.dtype}: expected "
            "(height, width) or (height, width, 3 or 4), of uint8 or uint16"
        )
    require_size("the array", pixels.shape[1], pixels.shape[0], _MAX_PHOTO_PIXELS)
    if pixels.dtype == np.uint16:
        pixels = _reduce_bit_depth(pixels)
    # A copy, because a capture loop may reuse its buffer while earlier frames are being measured.
    return Frame(np.array(_to_gray(Pillow.fromarray(pixels))), "array", number)


def _is_multi_frame(file: ImageFile) -> bool:
    """Returns whether `file` has a second frame of the same size as the first.

    Previews and depth maps, as in phones' JPEGs and some TIFFs, are not frames.
    """
    if file.format in ("MPO", "HEIF") or not getattr(file, "is_animated", False):
        return False
    size = file.size
    file.seek(1)
    same_size = file.size == size
    file.seek(0)
    return same_size


def _read_uncompressed_gray(file: ImageFile) -> Image | None:
    """Returns the pixels of an uncompressed 8-bit grayscale file, or None for any other file.

    Reading directly into an array saves two copies of each raw camera frame.
    """
    codec, _, offset, layout = file.tile[0]
    mode, stride, row_step = (
        layout if isinstance(layout, tuple) and codec == "raw" else (layout, 0, 1)
    )
    if codec != "raw" or mode != "L" or file.mode != "L" or file.fp is None:
        return None
    image = np.empty((file.height, file.width), np.uint8)
    strip = np.empty((max(_CACHED_BYTES // file.width, 1), stride or file.width), np.uint8)
    file.fp.seek(offset)
    for top in range(0, file.height, len(strip)):
        target = image[::row_step][top : top + len(strip)]
        rows = strip[: len(target)]
        if file.fp.readinto(rows) < rows.size:  # type: ignore[attr-defined]
            raise ValueError("the pixel data is truncated")
        target[:] = rows[:, : file.width]
    return image


def _decode_heif_gray(source: Path | bytes) -> Image:
    """Converts libheif's upright pixels directly, which saves Pillow's copy of 4 bytes a pixel."""
    rgb = np.asarray(open_heif(io.BytesIO(source) if isinstance(source, bytes) else source))
    return np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8)


def _is_16_bit_color(file: ImageFile) -> bool:
    if file.mode not in ("RGB", "RGBA") or not file.tile:
        return False
    layout = file.tile[0].args
    if file.format == "PPM":
        return isinstance(layout, tuple) and int(layout[-1]) > 255
    return ";16" in str(layout) and file.format != "BMP"  # in BMP, 16 bits are a whole pixel


def _decode_16_bit_gray(source: Path | bytes) -> NDArray[Any]:
    """Decodes with OpenCV, because Pillow keeps only the high byte of each color channel, which is
    4 bits of 12-bit data."""
    data = source if isinstance(source, bytes) else source.read_bytes()
    if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH)) is None:
        raise ValueError("its pixels cannot be decoded")
    return pixels


def _reduce_bit_depth(pixels: NDArray[Any]) -> Image:
    """Converts to 8 bits. The source depth (8, 10, 12, 14 or 16 bits) is inferred from the maximum
    pixel value."""
    used_bits = int(pixels.max()).bit_length()
    return to_uint8(pixels, max(8, used_bits + used_bits % 2))


def _to_gray(image: Pillow.Image) -> Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no defined range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        return _reduce_bit_depth(np.asarray(image))
    if (row_count := _STRIP_PIXELS // image.width) >= image.height:
        return _convert_to_gray(image)
    gray = np.empty((image.height, image.width), np.uint8)
    for top in range(0, image.height, row_count):
        bottom = min(top + row_count, image.height)
        gray[top:bottom] = _convert_to_gray(image.crop((0, top, image.width, bottom)))
    return gray


def _convert_to_gray(image: Pillow.Image) -> Image:
    if image.has_transparency_data:
        background = Pillow.new("RGBA", image.size, "white")
        image = Pillow.alpha_composite(background, image.convert("RGBA"))
    return np.asarray(image if image.mode == "L" else image.convert("L"))


def encode_image(image: NDArray[Any], suffix: str) -> bytes:
    quality = [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY] if suffix == ".jpg" else []
    return cv2.imencode(suffix, image, quality)[1].tobytes()


def to_uint8(pixels: NDArray[np.integer], bits: int) -> Image:
    """Returns a copy with the 8 most significant bits of `pixels`, which have `bits` bits."""
    return (pixels >> (bits - 8) if bits > 8 else pixels).astype(np.uint8)
