import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from camera.errors import InputError
from camera.sources.files import iter_frame_loaders
from camera.sources.images import encode_image, read_image

GREY = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("8-bit.bmp", GREY),
        ("UPPER.PNG", GREY),
        ("größe 链.tif", GREY),
        ("16-bit.png", GREY.astype(np.uint16) * 257),
        ("12-bit.tiff", GREY.astype(np.uint16) << 4),
        ("colour.png", np.dstack([GREY] * 3)),
        ("colour.bmp", np.dstack([GREY] * 3)),
        ("alpha.png", np.dstack([GREY] * 3 + [np.full_like(GREY, 255)])),
    ],
)
def test_every_format_decodes_to_the_same_image(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), GREY)


@pytest.mark.parametrize("shift", [4, 8])
@pytest.mark.parametrize(
    ("suffix", "channels"), [(".png", 3), (".png", 4), (".tif", 3), (".ppm", 3)]
)
def test_16_bit_color_keeps_its_significant_bits(suffix, channels, shift):
    pixels = np.dstack([GREY.astype(np.uint16) << shift] * 4)
    pixels[..., 3] = 65535
    assert np.array_equal(read_image(encode_image(pixels[..., :channels], suffix), "16-bit"), GREY)


def test_multi_frame_file_is_rejected_but_preview_is_ignored(tmp_path):
    image = Image.fromarray(GREY)
    file = tmp_path / "pages.tif"
    image.save(file, append_images=[image.reduce(4)])
    assert np.array_equal(read_image(file), GREY)
    image.save(file, append_images=[image])
    with pytest.raises(InputError, match="several frames"):
        read_image(file)


@given(st.sampled_from([".bmp", ".jpg", ".png", ".tif", ".webp"]), st.booleans(), st.data())
def test_corrupt_file_decodes_or_raises_input_error(suffix, is_16_bit, data):
    pixels = np.dstack([GREY[:8, :8]] * 3)
    corrupt = bytearray(encode_image(pixels * np.uint16(16) if is_16_bit else pixels, suffix))
    for index in data.draw(st.lists(st.integers(0, len(corrupt) - 1), min_size=1, max_size=3)):
        corrupt[index] ^= data.draw(st.integers(1, 255))
    try:
        assert read_image(bytes(corrupt), "corrupt").ndim == 2
    except InputError as error:
        assert str(error).startswith("corrupt")


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "phone.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "phone.png"), GREY)


def create_png_with_size(width, height):
    png = cv2.imencode(".png", GREY)[1].tobytes()
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is not a"),
        (b"hello", "is not a"),
        (cv2.imencode(".jpg", GREY)[1].tobytes()[:-900], "damaged"),
        (cv2.imencode(".png", GREY)[1].tobytes()[:-900], "damaged"),
        (cv2.imencode(".bmp", GREY)[1].tobytes()[:-900], "damaged"),
        (create_png_with_size(16_000, 16_000), "250 megapixels"),
        (create_png_with_size(90_000, 90_000), "250 megapixels"),
        (create_png_with_size(1, 70_000_000), "32,000 pixels a side"),
        (create_png_with_size(70_000_000, 1), "32,000 pixels a side"),
    ],
    ids=[
        "empty",
        "text",
        "truncated jpeg",
        "truncated png",
        "truncated bmp",
        "large",
        "huge",
        "tall",
        "wide",
    ],
)
def test_invalid_image_error_names_the_file(tmp_path, data, message):
    (tmp_path / "bad.png").write_bytes(data)
    for source in tmp_path / "bad.png", data:
        with pytest.raises(InputError, match=f"bad.png.*{message}"):
            read_image(source, "bad.png")


def test_directory_is_read_in_natural_order_skipping_other_files(tmp_path):
    for name in "10.png", "2.png", "1.PNG":
        Image.fromarray(GREY).save(tmp_path / name)
    (tmp_path / "old.png").mkdir()
    for name in "Thumbs.db", "._2.png", "2.json", "2.png.overlay.jpg":
        (tmp_path / name).write_text("stray")
    assert [load_frame().source for load_frame in iter_frame_loaders(tmp_path)] == [
        str(tmp_path / name) for name in ("1.PNG", "2.png", "10.png")
    ]


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "DSC0001.HIF"])
def test_heic_orientation_and_focal_length_are_read(tmp_path, name):
    blurred = cv2.GaussianBlur(GREY, (0, 0), 2)
    exif = Image.Exif()
    exif[274] = 6
    exif.get_ifd(34665)[41989] = 26
    image = Image.fromarray(np.rot90(blurred)).convert("RGB")
    image.save(tmp_path / name, "HEIF", exif=exif.tobytes(), quality=95)
    for path in tmp_path, tmp_path / name:
        (frame,) = (load_frame() for load_frame in iter_frame_loaders(path))
        assert cv2.absdiff(frame.image, blurred).max() < 4 and frame.focal_35mm == 26


@pytest.mark.parametrize("suffix", [".bmp", ".pgm"])
@pytest.mark.parametrize("width", [61, 64])
def test_uncompressed_file_is_read_completely_or_rejected(suffix, width):
    data = encode_image(GREY[:, :width], suffix)
    assert np.array_equal(read_image(data, "frame"), GREY[:, :width])
    with pytest.raises(
        InputError, match=r"frame: the image is damaged \(the pixel data is truncated"
    ):
        read_image(data[:-70], "frame")


def test_photo_of_200_megapixels_is_read_at_full_size(tmp_path):
    with (tmp_path / "phone.pgm").open("wb") as file:  # sparse, which saves encoding it
        file.seek(file.write(b"P5 16320 12240 255\n") + 16_320 * 12_240 - 1)
        file.write(b"\xff")
    pixels = read_image(tmp_path / "phone.pgm")
    assert (pixels.shape, pixels[-1, -1]) == ((12_240, 16_320), 255)


def test_conversion_in_strips_changes_no_pixel(monkeypatch):
    monkeypatch.setattr("camera.sources.images._STRIP_PIXELS", 7 * GREY.shape[1])
    assert np.array_equal(read_image(encode_image(np.dstack([GREY] * 3), ".png"), "color"), GREY)


def test_jfif_densities_are_ignored():
    """Writers disagree on their meaning, and also put them on images with square pixels."""
    jpeg = encode_image(GREY, ".jpg")
    assert jpeg[13:18] == b"\0\0\1\0\1"  # no unit, and the densities 1 and 1
    tagged = jpeg[:13] + b"\0\0\4\0\3" + jpeg[18:]
    assert np.array_equal(read_image(tagged, "tagged"), read_image(jpeg, "plain"))


def encode_jpeg(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), **{"format": "JPEG"} | options)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        encode_jpeg(GREY) + encode_jpeg(GREY[::4, ::4]),
        encode_jpeg(GREY) + b"\0\0\1\n\x0e\0\0\0DualShot_1" + encode_jpeg(GREY),
        encode_jpeg(GREY, xmp=b"<Container:Directory/>") + encode_jpeg(GREY),
        encode_jpeg(GREY, format="MPO", append_images=[Image.fromarray(GREY)], save_all=True),
    ],
    ids=["preview", "trailer", "portrait", "stereo"],
)
def test_photo_with_appended_images_is_no_video(tmp_path, data):
    (tmp_path / "photo.jpg").write_bytes(data)
    (frame,) = (load_frame() for load_frame in iter_frame_loaders(tmp_path / "photo.jpg"))
    assert np.array_equal(frame.image, read_image(encode_jpeg(GREY), "first"))
