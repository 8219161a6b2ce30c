import itertools
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.running import assert_close, model

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = PIXELS[..., 0]
DEEP = GREY.astype(np.uint16) * 257
ORIENTATION, PHOTOMETRIC = 0x0112, 262


def fitted(pumice, declared, picture, options="", name="p.png", **saving):
    Path("p.onnx").write_bytes(model(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    picture.save(name, **saving)
    pumice(f"run p.onnx {name} --output out.npz {options}")
    return np.load("out.npz")["y"]


def test_pictures_take_the_inputs_layout_and_statistics(pumice):
    picture = Image.fromarray(PIXELS)
    planes = fitted(pumice, "float[n,3,h,w]", picture, "--mean 0.1,0.2,0.3 --deviation 0.5")
    assert_close(planes, ((PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5).transpose(2, 0, 1)[None])
    assert_close(fitted(pumice, "uint8[1,6,8,3]", picture), PIXELS[None])
    assert_close(
        fitted(pumice, "float[6,8]", picture, "--scale 2/2"), np.asarray(picture.convert("L"))
    )
    assert_close(fitted(pumice, "uint8[6,6,3]", picture, "--crop"), PIXELS[:, 1:7])
    assert fitted(pumice, "float16[1,1,28,20]", picture).shape == (1, 1, 28, 20)
    assert fitted(pumice, "float[n,c,h,w]", picture, "--resize 10x12 --layout chw").shape == (
        1,
        3,
        10,
        12,
    )


@pytest.mark.parametrize("declared", ["uint8[6,8,1]", "uint8[6,8,3]"])
@pytest.mark.parametrize(
    ("picture", "saving"),
    [
        (Image.fromarray(GREY).convert("P"), {}),
        (Image.fromarray(GREY).convert("LA"), {}),
        (Image.fromarray(GREY).convert("CMYK"), {"name": "p.tif"}),
        (Image.fromarray(DEEP), {}),
        (Image.fromarray(DEEP), {"name": "p.pgm"}),
        (Image.fromarray(DEEP.astype(">u2")), {"name": "p.tif"}),
        (Image.fromarray(~DEEP), {"name": "p.tif", "tiffinfo": {PHOTOMETRIC: 0}}),
    ],
)
def test_each_way_to_store_grey_gives_the_same(pumice, declared, picture, saving):
    assert (fitted(pumice, declared, picture, **saving) == GREY[..., None]).all()


@pytest.mark.parametrize("name", ["p.png", "p.tif"])
@pytest.mark.parametrize("pixels", [GREY, DEEP, np.dstack([GREY] * 3 + [GREY | 255])])
def test_a_picture_is_turned_as_its_exif_says(pumice, name, pixels):
    exif = Image.Exif()
    exif[ORIENTATION] = 6  # to be shown turned clockwise
    lying = Image.fromarray(np.rot90(pixels))
    assert_close(fitted(pumice, "uint8[6,8]", lying, name=name, exif=exif), GREY)


@pytest.mark.parametrize("pixels", [GREY, DEEP])
def test_a_transparent_shade_becomes_white_or_alpha(pumice, pixels):
    picture, key, is_clear = Image.fromarray(pixels), int(pixels[0, 0]), GREY[0, 0] == GREY
    whitened = fitted(pumice, "uint8[6,8]", picture, transparency=key)
    assert_close(whitened, np.where(is_clear, 255, GREY))
    assert_close(fitted(pumice, "uint8[6,8,4]", picture, transparency=key)[..., 3], ~is_clear * 255)


def test_alpha_is_blended_over_white(pumice):
    veil = Image.new("RGBA", (8, 6), (0, 0, 0, 55))
    for picture in (veil, veil.quantize()):
        assert (fitted(pumice, "uint8[6,8,3]", picture) == 200).all()


def test_grey_keeps_its_sixteen_bits(pumice):
    dim = np.arange(48, dtype=np.uint16).reshape(6, 8) * 85  # as from a 12-bit sensor
    assert_close(fitted(pumice, "float[6,8]", Image.fromarray(dim)), dim / 65535)
    assert_close(fitted(pumice, "uint16[6,8]", Image.fromarray(dim), "--scale 257"), dim)


def black_ink_profile():
    """An ICC profile of a press on which any ink prints black."""
    corners = itertools.product((0, 1), repeat=4)
    lab = b"".join(bytes([0 if any(inks) else 255, 128, 128]) for inks in corners)
    matrix, ramp = (np.eye(3) * 65536).astype(">i4").tobytes(), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + ramp * 4 + lab + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_cmyk_goes_through_its_profile(pumice):
    cyan = Image.new("CMYK", (8, 6), (255, 0, 0, 0))
    assert (fitted(pumice, "uint8[6,8,3]", cyan, name="p.jpg") == (0, 255, 255)).all()
    printed = fitted(pumice, "uint8[6,8,3]", cyan, name="p.jpg", icc_profile=black_ink_profile())
    assert (printed == 0).all()


def test_lab_can_become_grey(pumice):
    white = Image.new("RGB", (8, 6), "white").convert("LAB")
    assert (fitted(pumice, "uint8[6,8]", white, name="p.tif") == 255).all()


@pytest.mark.filterwarnings("always")
def test_more_frames_than_one_give_a_warning_but_a_phones_previews_do_not(pumice):
    picture = Image.fromarray(GREY)
    more = {"save_all": True, "append_images": [Image.fromarray(~GREY)]}
    assert_close(fitted(pumice, "uint8[6,8]", picture, name="p.tif", **more), GREY)
    assert "warning: 'p.tif' has 2 frames" in pumice("run p.onnx p.tif")
    picture.save("p.jpg", "MPO", **more)
    assert "warning" not in pumice("run p.onnx p.jpg")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("float.tif", "have no known range"),
        ("cut.png", "truncated"),
        ("phone.heic", "of a kind that Pillow lacks"),
        ("ink.jpg", "its colour profile is damaged"),
        ("exif.png", "its EXIF data is damaged"),
    ],
)
def test_a_picture_that_cannot_be_read_says_why(pumice, name, message):
    fitted(pumice, "uint8[6,8]", Image.fromarray(PIXELS))
    Image.fromarray(GREY.astype(np.float32)).save("float.tif")
    Image.fromarray(GREY).save("exif.png", exif=b"Exif\0\0garbage!")
    Image.new("CMYK", (8, 6)).save("ink.jpg", icc_profile=b"garbage")
    Path("cut.png").write_bytes(Path("p.png").read_bytes()[:-60])
    Path("phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    (error,) = pumice(f"run p.onnx {name}", status=1).splitlines()
    assert f"'{name}'" in error and message in error
