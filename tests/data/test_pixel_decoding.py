"""Bit depth, polarity, transparent backgrounds and malformed EXIF tags, on files written by independent encoders."""

import io
import pickle
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

import difnb
from difnb.data.images import convert_to_pil, get_image_path, validate_images

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
GREY_RGB = np.dstack([GREY] * 3)
RGB = np.dstack([GREY, GREY.T, GREY[::-1]])
WHITE = np.full_like(GREY, 255)


def scale_samples(pixels, bit_depth):
    return (pixels / 255 * (2**bit_depth - 1)).round().astype(np.uint16)


def encode_png(samples, significant_bits=None):
    samples = np.atleast_3d(samples).astype(">u2")
    height, width, channel_count = samples.shape
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][channel_count - 1], 0, 0, 0)]
    if significant_bits:
        chunks.append(b"sBIT" + bytes([significant_bits] * channel_count))
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in samples)), b"IEND"]
    body = b"".join(struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return io.BytesIO(b"\x89PNG\r\n\x1a\n" + body)


def encode_tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file


def encode_packed_tiff(samples):
    bits = "".join(f"{value:012b}" for value in samples.ravel())
    tags = {256: 16, 257: 16, 258: 12, 259: 1, 262: 1, 273: 110, 278: 16, 279: len(bits) // 8}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return io.BytesIO(b"II*\0" + struct.pack("<IH", 8, 8) + entries + bytes(4) + int(bits, 2).to_bytes(len(bits) // 8))


UNDECLARED_DEPTH_ENCODINGS = {
    "grey PNG": (encode_png, GREY, GREY_RGB),
    "RGB PNG": (encode_png, RGB, RGB),
    "RGBA PNG": (lambda samples: encode_png(np.dstack([samples, scale_samples(WHITE, 16)])), RGB, RGB),
    "grey and alpha PNG": (lambda samples: encode_png(np.dstack([samples, scale_samples(WHITE, 16)])), GREY, GREY_RGB),
    "grey TIFF": (encode_tiff, GREY, GREY_RGB),
    "RGB TIFF": (encode_tiff, RGB, RGB),
    "big-endian RGB TIFF": (lambda samples: encode_tiff(samples, byteorder=">"), RGB, RGB),
    "compressed RGB TIFF": (lambda samples: encode_tiff(samples, compression="zlib"), RGB, RGB),
}


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
@pytest.mark.parametrize("name", UNDECLARED_DEPTH_ENCODINGS)
def test_undeclared_depth_needs_value_range(name, bit_depth):
    encode, pixels, expected = UNDECLARED_DEPTH_ENCODINGS[name]
    file = encode(scale_samples(pixels, bit_depth))
    with pytest.raises(ValueError, match="value_range="):
        validate_images([file])
    images = difnb.read_images([file, Image.open(file)], value_range=(0, 2**bit_depth - 1))
    for index in [0, 1, 1]:
        np.testing.assert_array_equal(images[index], expected)


@pytest.mark.parametrize("divisor", [1, 8])
@pytest.mark.parametrize("name", UNDECLARED_DEPTH_ENCODINGS)
def test_full_range_files_need_no_argument_even_if_dark(name, divisor):
    encode, pixels, expected = UNDECLARED_DEPTH_ENCODINGS[name]
    np.testing.assert_array_equal(convert_to_pil(encode(scale_samples(pixels // divisor, 16))), expected // divisor)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (encode_png(scale_samples(GREY, 12), significant_bits=12), GREY_RGB),
        (encode_png(scale_samples(RGB, 10), significant_bits=10), RGB),
        (encode_png(scale_samples(GREY, 16), significant_bits=8), GREY_RGB),
        (encode_packed_tiff(scale_samples(GREY, 12)), GREY_RGB),
        (encode_tiff(scale_samples(GREY, 12), extratags=[(281, "H", 1, 4095)]), GREY_RGB),
        (encode_tiff(scale_samples(GREY, 16), photometric="miniswhite"), 255 - GREY_RGB),
        (encode_tiff(GREY.astype(np.float32) / 255, photometric="miniswhite"), 255 - GREY_RGB),
        (encode_tiff(GREY, photometric="miniswhite"), 255 - GREY_RGB),
        (io.BytesIO(b"P5 16 16 4095\n" + scale_samples(GREY // 8, 12).astype(">u2").tobytes()), GREY_RGB // 8),
    ],
)
def test_declared_depth_and_polarity_apply(file, expected):
    np.testing.assert_array_equal(convert_to_pil(file), expected)


@pytest.mark.parametrize(("dtype", "black"), [("uint16", 30000), ("int16", -100), ("float32", 0)])
def test_offset_signed_and_float_samples_need_value_range(dtype, black):
    file = encode_tiff(GREY.astype(dtype) + black)
    with pytest.raises(ValueError, match="value_range="):
        convert_to_pil(file)
    np.testing.assert_array_equal(difnb.read_images([file], value_range=(black, black + 255))[0], GREY_RGB)
    with pytest.raises(ValueError, match="exceed value_range"):
        difnb.read_images([file], value_range=(black, black + 100))[0]


@pytest.mark.parametrize("pixels", [np.dstack([WHITE, GREY]), np.dstack([WHITE, WHITE - 10, WHITE, GREY])])
def test_white_drawing_needs_background(pixels):
    with pytest.raises(ValueError, match='background="black"'):
        convert_to_pil(pixels)
    np.testing.assert_array_equal(np.asarray(difnb.read_images([pixels], background="black")[0])[..., 0], GREY)


def test_ordinary_transparent_and_dark_images_need_no_argument():
    mostly_white_image = np.full((40, 40, 2), 255, np.uint8)
    mostly_white_image[0, 0, 1] = 0
    mostly_white_image[20, 10:20, 0] = 0
    np.testing.assert_array_equal(np.asarray(convert_to_pil(mostly_white_image))[..., 0], mostly_white_image[..., 0])
    np.testing.assert_array_equal(convert_to_pil(np.dstack([WHITE * 0, GREY])), 255 - GREY_RGB)
    np.testing.assert_array_equal(convert_to_pil(np.dstack([WHITE, WHITE])), np.dstack([WHITE] * 3))
    np.testing.assert_array_equal(convert_to_pil(RGB // 32), RGB // 32)


def test_load_data_passes_the_decoding_options_to_every_split(tmp_path):
    for split in ["train", "test"]:
        (tmp_path / split / "a").mkdir(parents=True)
        (tmp_path / split / "a/1.png").write_bytes(encode_png(scale_samples(GREY, 12)).getvalue())
        Image.fromarray(np.dstack([WHITE, GREY])).save(tmp_path / split / "a/2.png")
    data = pickle.loads(pickle.dumps(difnb.load_data(tmp_path, value_range=(0, 4095), background=(0, 0, 0))))
    for image in [*data.train.images, *data.train.held_out.images]:
        np.testing.assert_array_equal(image, GREY_RGB)
    assert get_image_path(data.test.images, 1) == str(tmp_path / "test/a/2.png")


@pytest.mark.parametrize("options", [{"value_range": 12}, {"value_range": (9, 1)}, {"background": "dark"}, {"background": 0}])
def test_invalid_decoding_options_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        difnb.read_images([], **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("tag", "tag_type", "count"), [(283, 2, 8), (271, 5, 1), (34665, 2, 8), (34853, 5, 1)])
def test_malformed_exif_tag_does_not_affect_orientation(image_format, tag, tag_type, count):
    entries = struct.pack("<HHIIHHII", 274, 3, 1, 6, tag, tag_type, count, 38)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4) + b"300 dpi\0"
    file = io.BytesIO()
    Image.fromarray(RGB[:8]).save(file, image_format, exif=exif)
    np.testing.assert_array_equal(convert_to_pil(file), np.rot90(np.asarray(Image.open(file)), -1))


def test_unsupported_tiff_names_its_sample_type():
    with pytest.raises(ValueError, match="floating-point colour"):
        convert_to_pil(encode_tiff(RGB.astype(np.float32), photometric="rgb"))
