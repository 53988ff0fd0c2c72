"""Image encodings from cameras, scanners and editors, each compared with the original pixels."""

import struct
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageCms, ImageFile

from difnb import Exhaustive, ZeroShot
from difnb.data.images import LazyImages, convert_to_pil, pad_to_square, resize_and_crop, validate_images
from difnb.data.loading import load_data
from difnb.data.synthetic import RenderAttributes, load_fashion_mnist, render_garment

RGB = render_garment(load_fashion_mnist("train")[0][0], RenderAttributes("orange", background="teal"))[:, 2:30]
IMAGE = Image.fromarray(RGB)
GREY = RGB[..., 0]
GREY_RGB = np.dstack([GREY] * 3)
IS_OPAQUE = GREY > 0
ALPHA = (IS_OPAQUE * 255).astype(np.uint8)
ON_WHITE = np.where(IS_OPAQUE[..., None], RGB, 255).astype(np.uint8)
PALETTE = (np.arange(768).reshape(256, 3) * 37 % 256).astype(np.uint8)
LOSSLESS_HEIC = {"format": "HEIF", "quality": -1, "chroma": 444, "matrix_coefficients": 0}
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# A profile in which the first channel is blue and the last is red.
BGR_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
BGR_PROFILE = BGR_PROFILE.replace("sRGB".encode("utf-16-be"), "BGR8".encode("utf-16-be"))
# The stored pixels of the upright image, by EXIF orientation.
PIXELS_BY_ORIENTATION = {
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(RGB, -1),
}


def encode_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def create_palette_image():
    image = Image.fromarray(GREY)
    image.putpalette(PALETTE.tobytes())
    return image


# By file name: the image to save, the save options, and the expected decoded pixels.
ENCODINGS = {
    **{
        f"exif-{orientation}.png": (stored, {"exif": encode_exif(orientation)}, RGB)
        for orientation, stored in PIXELS_BY_ORIENTATION.items()
    },
    "exif.webp": (PIXELS_BY_ORIENTATION[6], {"exif": encode_exif(6), "lossless": True}, RGB),
    "exif.tiff": (PIXELS_BY_ORIENTATION[6], {"exif": encode_exif(6)}, RGB),
    "exif-lzw.tiff": (PIXELS_BY_ORIENTATION[8], {"exif": encode_exif(8), "compression": "tiff_lzw"}, RGB),
    "exif.heic": (PIXELS_BY_ORIENTATION[6], {"exif": encode_exif(6), **LOSSLESS_HEIC}, RGB),
    "exif-grey.tiff": (np.rot90(GREY), {"exif": encode_exif(6)}, GREY_RGB),
    "exif-16-bit.tiff": (np.rot90(GREY).astype(np.uint16) * 257, {"exif": encode_exif(6)}, GREY_RGB),
    "corrupt-exif.png": (RGB, {"exif": b"Exif\0\0nonsense"}, RGB),
    "grey.png": (GREY, {}, GREY_RGB),
    "bilevel.tif": (IS_OPAQUE, {"compression": "group4"}, np.dstack([ALPHA] * 3)),
    "palette.png": (create_palette_image(), {}, PALETTE[GREY]),
    "palette.gif": (create_palette_image(), {}, PALETTE[GREY]),
    "palette-alpha.png": (create_palette_image(), {"transparency": 0}, np.where(IS_OPAQUE[..., None], PALETTE[GREY], 255)),
    "alpha.png": (np.dstack([RGB, ALPHA]), {}, ON_WHITE),
    "alpha.webp": (np.dstack([RGB, ALPHA]), {"lossless": True}, ON_WHITE),
    "grey-alpha.png": (np.dstack([GREY, ALPHA]), {}, ON_WHITE[..., [0, 0, 0]]),
    "cmyk.tiff": (Image.frombytes("CMYK", IMAGE.size, np.dstack([255 - RGB, 0 * GREY]).tobytes()), {}, RGB),
    "16-bit.png": (GREY.astype(np.uint16) * 257, {}, GREY_RGB),
    "16-bit.pgm": (GREY.astype(np.uint16) * 257, {}, GREY_RGB),
    "16-bit-big-endian.tiff": ((GREY.astype(np.uint16) * 257).astype(">u2"), {}, GREY_RGB),
    "float.tiff": (GREY.astype(np.float32) / 255, {}, GREY_RGB),
    "srgb.png": (RGB, {"icc_profile": SRGB_PROFILE}, RGB),
    "other-profile.png": (RGB[..., ::-1], {"icc_profile": BGR_PROFILE}, RGB),
    "other-profile-alpha.png": (np.dstack([RGB[..., ::-1], ALPHA]), {"icc_profile": BGR_PROFILE}, ON_WHITE),
    "corrupt-profile.png": (RGB, {"icc_profile": b"nonsense"}, RGB),
    "animated.png": (RGB, {"save_all": True, "append_images": [IMAGE.rotate(180)]}, RGB),
    "plain.heic": (RGB, LOSSLESS_HEIC, RGB),
    "plain.bmp": (RGB, {}, RGB),
    "UPPER.PNG": (RGB, {}, RGB),
    "png-content.jpg": (RGB, {"format": "PNG"}, RGB),
    "png-content.txt": (RGB, {"format": "PNG"}, RGB),
    "no-extension": (RGB, {"format": "PNG"}, RGB),
    "one-pixel.png": (RGB[:1, :1], {}, RGB[:1, :1]),
    "one-row.png": (np.tile(RGB[16:17], (1, 2000, 1)), {}, np.tile(RGB[16:17], (1, 2000, 1))),
}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("forms") / "boot"
    directory.mkdir()
    for name, (image, options, _) in ENCODINGS.items():
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(directory / name, **options)
    return directory


@pytest.mark.parametrize("name", ENCODINGS)
def test_encoding_decodes_to_expected_pixels(image_directory, name):
    decoded_image = convert_to_pil(image_directory / name)
    assert np.array_equal(decoded_image, ENCODINGS[name][2])
    assert np.array_equal(convert_to_pil(decoded_image), decoded_image)
    with open(image_directory / name, "rb") as file:
        assert np.array_equal(convert_to_pil(Image.open(file)), decoded_image)


def test_encodings_score_like_expected_pixels(image_directory, compute_scores):
    data = load_data(image_directory.parent)
    assert data.labels == ["boot"] * len(ENCODINGS)
    assert np.array_equal(
        compute_scores(data.images), compute_scores([ENCODINGS[path.name][2].astype(np.uint8) for path in data.images])
    )


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (IMAGE.convert("CMYK"), {}),
        (IMAGE, {"progressive": True}),
        (Image.fromarray(PIXELS_BY_ORIENTATION[6]), {"exif": encode_exif(6)}),
        (IMAGE, {"exif": b"Exif\0\0nonsense"}),
        (IMAGE, {"format": "MPO", "save_all": True, "append_images": [IMAGE.rotate(180)]}),
    ],
)
def test_jpeg_variant_differs_only_by_compression_error(tmp_path, model, image, options):
    image.save(tmp_path / "a.jpg", quality=100, subsampling=0, **options)
    validate_images([tmp_path / "a.jpg"])
    assert np.abs(np.asarray(convert_to_pil(tmp_path / "a.jpg"), int) - RGB).max() <= 4
    jpeg_label, original_label = ZeroShot(model.with_framing("crop"), ["ankle boot", "shirt"], evaluator=Exhaustive(2)).predict(
        [tmp_path / "a.jpg", RGB]
    )
    assert jpeg_label == original_label


def test_arrays_with_one_to_four_channels_convert_to_rgb():
    assert np.array_equal(convert_to_pil(GREY[..., None]), GREY_RGB)
    assert np.array_equal(convert_to_pil(np.dstack([RGB, ALPHA])), ON_WHITE)
    assert convert_to_pil(np.array([[[0, 51]]], np.uint8)).getpixel((0, 0)) == (204, 204, 204)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (RGB / 255, "uint8.*float64"),
        (RGB.transpose(2, 0, 1), "channels come first"),
        (RGB.ravel(), "H×W"),
        (RGB[:0], "H×W"),
        (None, "got NoneType"),
        (Image.fromarray(GREY.astype(np.float32)), "no defined white"),
        (Image.fromarray(GREY.astype(np.int32)), "no defined white"),
    ],
)
def test_invalid_image_is_rejected(item, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert_to_pil(item)


@pytest.mark.parametrize("shape", [(28, 28), (32, 32), (97, 97), (40, 91), (333, 100), (7, 12)])
def test_resize_and_crop_matches_resize_then_centre_crop(shape):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    height, width = (int(32 * length / min(shape)) for length in shape)
    top = round((height - 32) / 2)
    left = round((width - 32) / 2)
    expected = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC), int)[top : top + 32, left : left + 32]
    assert np.abs(resize_and_crop(image, 32) - expected).max() <= (shape[0] != shape[1])


def test_pad_to_square_centres_pixels_on_black():
    assert np.array_equal(pad_to_square(RGB), np.pad(RGB, [(0, 0), (2, 2), (0, 0)]))
    assert np.array_equal(pad_to_square(RGB[:30], aspect=0.4), np.pad(RGB[:30, 8:20], [(0, 0), (9, 9), (0, 0)]))


@pytest.mark.parametrize(
    "create_container", [list, lambda paths: LazyImages(paths, pad_to_square), lambda paths: pd.Series(paths)[::-1]]
)
def test_one_error_lists_every_unreadable_file(tmp_path, create_container):
    large_image = IMAGE.resize((200, 200))
    for suffix in ["jpg", "png", "webp", "tiff", "heic"]:
        valid_path = tmp_path / f"valid.{suffix}"
        large_image.save(valid_path)
        (tmp_path / f"invalid-truncated.{suffix}").write_bytes(valid_path.read_bytes()[: valid_path.stat().st_size * 3 // 4])
    (tmp_path / "invalid-empty.jpg").touch()
    (tmp_path / "invalid-page.jpg").write_text("<html>Not found</html>")
    large_image.save(tmp_path / "invalid-program.eps")
    paths = [*tmp_path.iterdir(), tmp_path / "invalid-missing.png"]
    with pytest.raises(ValueError, match="9 of 14 images") as error:
        validate_images(create_container(paths))
    assert {path for path in paths if f"{path}:" in str(error.value)} == {path for path in paths if "invalid-" in path.name}


@pytest.mark.parametrize("single_image", ["a.png", IMAGE, RGB, GREY, iter([RGB])])
def test_single_image_is_rejected_as_sequence(single_image):
    with pytest.raises(TypeError, match="sequence of images"):
        validate_images(single_image)


def test_array_batch_dtype_is_validated():
    validate_images(np.stack([GREY, GREY]))
    with pytest.raises(TypeError, match="uint8"):
        validate_images(np.zeros((2, 8, 8, 3)))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_oversized_image_is_rejected_without_decoding(tmp_path, monkeypatch, side):
    path = tmp_path / "oversized.png"
    IMAGE.save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("the image was decoded"))
    with pytest.raises(ValueError, match="limit of 120,000,000 pixels"):
        validate_images([path])
