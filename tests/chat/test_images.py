"""Files as phones and screenshot tools save them give the picture that a person sees."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from clover_serve.chat.conversation import SentImage
from clover_serve.chat.images import ImageDecoder, count_tokens, grid
from clover_serve.core import ImageRules
from clover_serve.util.errors import RequestError
from tests.support.images import RULES, in_base64, noise, picture, saved

COLOURS = np.array(
    [[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[0, 0, 0], [128] * 3, [255] * 3]], np.uint8
)
GREYS = np.array([[0, 50, 100], [150, 200, 255]], np.uint8)
Turn = Image.Transpose
# What a camera stores, for each EXIF orientation, so that a viewer shows the picture upright.
STORED = [Turn.FLIP_LEFT_RIGHT, Turn.ROTATE_180, Turn.FLIP_TOP_BOTTOM, Turn.TRANSPOSE, Turn.ROTATE_90]
STORED += [Turn.TRANSVERSE, Turn.ROTATE_270]


def tiles(colours, side=32):
    return Image.fromarray(colours.repeat(side, axis=0).repeat(side, axis=1))


def decoded(raw, rules=RULES):
    sent = SentImage(in_base64(raw))
    found = ImageDecoder().decode(sent, rules)
    assert found.tokens == count_tokens(sent, rules)
    return found


def assert_shows(raw, colours, rules=RULES):
    found = decoded(raw, rules)
    pixels = np.frombuffer(found.pixels, np.uint8).reshape(32 * found.rows, 32 * found.columns, 3)
    wanted = colours if colours.ndim == 3 else np.stack([colours] * 3, axis=-1)
    np.testing.assert_allclose(pixels[16::32, 16::32].astype(int), wanted, atol=5)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth=8, colour=2, lines=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("PNG", "RGB", {}),
        ("PNG", "RGBA", {}),
        ("PNG", "P", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"icc_profile": b"damaged", "exif": b"Exif\0\0damaged"}),
        ("JPEG", "CMYK", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [noise(8, 8)]}),
        ("WEBP", "RGB", {}),
        ("WEBP", "RGB", {"save_all": True, "append_images": [noise(64, 96)], "lossless": True}),
        ("GIF", "P", {"save_all": True, "append_images": [noise(64, 96)]}),
    ],
)
def test_colours_survive_each_format(kind, mode, options):
    image = tiles(COLOURS).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert_shows(saved(image, kind, **options), COLOURS)


def test_grey_and_sixteen_bits_keep_their_levels():
    assert_shows(saved(tiles(GREYS), "JPEG"), GREYS)
    assert_shows(saved(tiles(GREYS).convert("LA")), GREYS)
    assert_shows(saved(tiles(GREYS > 120)), (GREYS > 120) * 255)
    assert_shows(saved(tiles(GREYS.astype(np.uint16) * 257)), GREYS)
    deep = (np.array(tiles(COLOURS)).astype(int) * 257).astype(">u2")
    assert_shows(png(96, 64, 16, lines=b"".join(b"\0" + line.tobytes() for line in deep)), COLOURS)


def test_what_is_transparent_shows_white():
    over_white = 255 - (255 - COLOURS.astype(int)) * GREYS[..., None] / 255
    for kind in ("PNG", "WEBP"):
        assert_shows(saved(tiles(np.dstack([COLOURS, GREYS])), kind, lossless=True), over_white)
    keyed = np.where(GREYS == 0, 255, GREYS)
    assert_shows(saved(tiles(GREYS).convert("P"), "GIF", transparency=0), keyed)
    assert_shows(saved(tiles(GREYS.astype(np.uint16) * 257), transparency=0), keyed)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    for orientation, turn in enumerate(STORED, 2):
        exif = Image.Exif()
        exif[0x0112] = orientation
        assert_shows(
            saved(tiles(COLOURS, 200).transpose(turn), kind, exif=exif), COLOURS, ImageRules(32, 1, 7)
        )


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    assert_shows(saved(tiles(COLOURS), icc_profile=swapped), COLOURS[..., ::-1])


def test_the_digest_is_of_what_is_seen():
    image = noise(64, 96)
    assert decoded(saved(image)) == decoded(saved(image, "WEBP", lossless=True))
    before = decoded(saved(image))
    image.putpixel((5, 5), (1, 2, 3))
    assert decoded(saved(image)).digest != before.digest
    assert picture(2, 3).pixels == picture(3, 2).pixels
    assert picture(2, 3).digest != picture(3, 2).digest


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not a readable"),
        (b"<svg/>", "not a readable"),
        (saved(noise(8, 8), "TIFF"), "not a readable"),
        (saved(noise(64, 64))[:5000], "cut short"),
        (saved(noise(64, 64), "JPEG")[:1500], "cut short"),
        (png(7000, 7000), "megapixels"),
        (png(10_000, 10_000), "megapixels"),
        (png(60_000, 60_000), "megapixels"),
        (png(1, 201), "times as long"),
    ],
    ids=range(9),
)
@pytest.mark.filterwarnings("ignore:Image size")
def test_a_bad_file_is_refused(raw, cause):
    with pytest.raises(RequestError, match=cause):
        decoded(raw)


@given(
    st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 200), st.binary(min_size=1, max_size=4)
)
def test_a_damaged_file_is_refused_or_gives_a_whole_picture(kind, at, damage):
    raw = saved(noise(16, 24), kind)
    try:
        found = decoded(raw[:at] + damage + raw[at + len(damage) :])
    except RequestError:
        return
    assert len(found.pixels) == found.tokens * 32 * 32 * 3


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 4096))
def test_no_image_takes_more_than_the_cap_however_it_is_turned(height, width, cap):
    rules = ImageRules(32, min(64, cap), cap)
    rows, columns = grid(height, width, rules)
    assert 1 <= rows * columns <= cap
    assert grid(width, height, rules) == (columns, rows)


def test_a_resent_image_is_not_decoded_again():
    pictures, data = ImageDecoder(), in_base64(saved(noise(32, 32)))
    assert pictures.decode(SentImage(data), RULES) is pictures.decode(SentImage(data), RULES)
