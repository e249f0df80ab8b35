import base64
import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

from cnn_lab.data.images import Decoding, UnreadableImage, decode, decode_many
from cnn_lab.settings.size import Size

COLOURS = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (220, 220, 40)]], np.uint8)
# The four colours, stored on their side with a rotation to undo, as a phone would.
HEIC = """
AAAAHGZ0eXBoZWl4AAAAAG1pZjFoZWl4bWlhZgAAAcltZXRhAAAAAAAAACFoZGxyAAAAAAAAAABw
aWN0AAAAAAAAAAAAAAAAAAAAADRpbG9jAAAAAERAAAIAAQAAAAAB7QABAAAAAAAAALMAAgAAAAAC
oAABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZlAgAA
AQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABCGlwcnAAAADnaXBjbwAAAHdodmNDAQQIAAAAnjgA
AAAAHvAA/P/4+AAADwNgAAEAF0ABDAH//wQIAAADAJ44AAADAAAeugJAYQABACpCAQEECAAAAwCe
OAAAAwAAHpAEECCy3VyU1zcBDQYEAAADAGQAAAMABCBiAAEACEQBwXMYMAiQAAAAE2NvbHJuY2x4
AAEADQAGgAAAABRpc3BlAAAAAAAAAEAAAABAAAAAKGNsYXAAAAAgAAAAAQAAACAAAAAB////4AAA
AAL////gAAAAAgAAABBwaXhpAAAAAAMICAgAAAAJaXJvdAMAAAAZaXBtYQAAAAAAAAABAAEGgQID
BYSGAAAAGmlyZWYAAAAAAAAADmNkc2MAAgABAAEAAADfbWRhdAAAAK8oAa8E+EEyaS/O///+nl3/
/oRX79X4H9P/4mFhfxSuszv8cP6N2YR4/tSjIq/9LvsP7Sc3/zcTJH3uFaTxmjRSjdfoM7JiVXMQ
jhV47SHNEzEcnqVp7ZpRSMwvZsN7XKssTkARumbG55cOrIr+knYIuiLpdxT1Z4S+TI/2fzv5/TQS
cNhnUu17wIZ2Af5PYo2bmyKMRU8afCOwXY7tzr0dElhEb2l3hBSkFbDRHeaAAAAABkV4aWYAAE1N
ACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA
"""


def quadrants(side=32):
    return Image.fromarray(COLOURS.repeat(side // 2, 0).repeat(side // 2, 1))


def assert_quadrants(pixels):
    np.testing.assert_allclose(pixels[8::16, 8::16].astype(int), COLOURS, atol=12)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *((kind, "RGB") for kind in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")),
        *(("JPEG", "CMYK"), ("TIFF", "CMYK"), ("PNG", "RGBA"), ("JPEG2000", "RGB")),
    ],
)
def test_formats_decode_whatever_their_suffix(tmp_path, kind, mode):
    quadrants().convert(mode).save(tmp_path / "photo.jpg", kind)
    assert_quadrants(decode(tmp_path / "photo.jpg", 32, "crop"))


def test_heic_is_upright_and_pillow_is_left_as_it_was(tmp_path):
    (tmp_path / "IMG_1.HEIC").write_bytes(base64.b64decode(HEIC))
    filters, limit = list(warnings.filters), Image.MAX_IMAGE_PIXELS
    assert_quadrants(decode(tmp_path / "IMG_1.HEIC", 32, "crop"))
    assert "HEIF" not in Image.OPEN
    assert (filters, limit) == (warnings.filters, Image.MAX_IMAGE_PIXELS)


@pytest.mark.parametrize(("kind", "side"), [("JPEG", 512), ("PNG", 32), ("TIFF", 32), ("WEBP", 32)])
def test_every_exif_orientation_comes_out_upright(tmp_path, kind, side):
    stored = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_90 TRANSVERSE ROTATE_270"
    for orientation, name in enumerate(stored.split(), 2):
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = tmp_path / str(orientation)
        quadrants(side).transpose(Image.Transpose[name]).save(path, kind, exif=exif)
        assert_quadrants(decode(path, 32, "crop"))
        with Image.open(path) as opened:
            assert_quadrants(decode(opened, 32, "crop"))


def test_damaged_exif_costs_neither_the_photo_nor_a_warning(tmp_path, recwarn):
    for number, exif in enumerate([b"II*\0\x08\0\0\0\xff\xff junk", b"not a TIFF header"]):
        for kind in ("JPEG", "PNG"):
            quadrants().save(tmp_path / f"{number}.{kind}", exif=b"Exif\0\0" + exif)
            assert_quadrants(decode(tmp_path / f"{number}.{kind}", 32, "crop"))
    assert not recwarn


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
@pytest.mark.parametrize("level", [0, 100, 255])
def test_sixteen_bit_grey_is_scaled(tmp_path, suffix, level):
    Image.fromarray(np.full((8, 8), level * 257, np.uint16)).save(tmp_path / f"grey.{suffix}")
    assert (decode(tmp_path / f"grey.{suffix}", 8, "crop") == level).all()


def test_transparency_goes_over_white(tmp_path):
    Image.new("RGBA", (8, 8), (255, 0, 0, 0)).save(tmp_path / "alpha.png")
    Image.new("LA", (8, 8), (0, 0)).save(tmp_path / "grey.png")
    Image.new("P", (8, 8), 0).save(tmp_path / "palette.gif", transparency=0)
    Image.new("I;16", (8, 8), 500).save(tmp_path / "deep.png", transparency=500)
    assert all(
        (each.pixels == 255).all() for each in decode_many(tmp_path.iterdir(), Decoding(Size.of(8)))
    )
    half = decode(Image.new("RGBA", (8, 8), (0, 0, 0, 128)), 8, "crop")
    assert (half == 127).all()


def test_crop_keeps_the_centre_and_stretch_the_whole():
    wide = np.zeros((16, 48, 3), np.uint8)
    wide[:, 14:34] = 255
    assert (decode(wide, 8, "crop") == 255).all()
    assert decode(wide, 8, "stretch")[0, ::3, 0].tolist() == pytest.approx([0, 255, 0], abs=10)


def test_shrinking_is_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8), (256, 128))
    np.testing.assert_allclose(decode(stripes, 8, "crop"), 127.5, atol=3)


def test_arrays_of_each_usual_type_agree():
    array = np.asarray(quadrants())
    for same in (array, array / 255, array.astype(np.float32), array.astype(int)):
        np.testing.assert_array_equal(decode(same, 32, "crop"), array)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (np.zeros((3, 8, 8), np.uint8), "move the bands last"),
        (np.full((8, 8, 3), -1.5), "run from -1.5"),
        (np.full((8, 8, 3), np.nan), "NaN"),
        (np.zeros((0, 8, 3), np.uint8), "limits"),
        (7, "not a path"),
    ],
)
def test_odd_values_are_refused(source, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(source, 8, "crop")


def test_unreadable_files_give_their_reason_in_order(tmp_path):
    whole = io.BytesIO()
    Image.effect_noise((300, 300), 60).save(whole, "JPEG")
    contents = {
        "cut off": whole.getvalue()[:9000],
        "empty": b"",
        "not an image": b"<html>Not found</html>",
        "fine": whole.getvalue(),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    names = [*contents, "no such file"]
    for name, result in zip(
        names, decode_many(map(tmp_path.joinpath, names), Decoding(Size.of(8))), strict=True
    ):
        assert result.pixels.shape == (8, 8, 3) if name == "fine" else name in str(result)


def test_a_header_past_the_pixel_limit_is_refused(tmp_path):
    for kind in ("PNG", "JPEG"):
        quadrants().save(tmp_path / kind, kind)
    png, jpeg = (bytearray((tmp_path / kind).read_bytes()) for kind in ("PNG", "JPEG"))
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = struct.pack(">HH", 60_000, 60_000)
    for content in (png, jpeg):
        (tmp_path / "huge").write_bytes(content)
        with pytest.raises(UnreadableImage, match="limit"):
            decode(tmp_path / "huge", 8, "crop")


def test_many_sources_are_streamed():
    taken = []

    def endless():
        while True:
            taken.append(1)
            yield np.full((4, 4), len(taken) % 256, np.uint8)

    results = decode_many(endless(), Decoding(Size.of(4)))
    assert [next(results).pixels[0, 0, 0] for _ in range(200)] == list(range(1, 201))


def test_copies_share_a_digest_at_any_size_whatever_their_metadata(tmp_path):
    photo = quadrants(512)
    photo.save(tmp_path / "a.jpg")
    photo.save(tmp_path / "b.jpg", comment="from my holiday")
    photo.rotate(90).save(tmp_path / "c.jpg")
    paths = sorted(tmp_path.iterdir())
    small, large = ([d.digest for d in decode_many(paths, Decoding(Size.of(s)))] for s in (32, 300))
    assert small == large
    assert small[0] == small[1] != small[2]


def test_a_wide_size_keeps_the_middle_of_a_square():
    image = np.zeros((48, 48, 3), np.uint8)
    image[14:34] = 255
    pixels = decode(image, Size(4, 12), "crop")
    assert pixels.shape == (4, 12, 3) and (pixels == 255).all()
