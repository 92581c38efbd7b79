"""Picture files as programs save them, against Pillow, which Moonshot's processor uses."""

import io
import math
import struct
import zlib

import numpy as np
import pytest
from harness import PICTURES, VISION, millrace, refusal
from PIL import Image, ImageOps

PAD = 277
ONE_IMAGE = ["run", "--model-root", VISION, "--device", "cpu", "--prompt-ids", PAD, "--max-new", 1]
MOST_PATCHES, MOST_SIDE_PIXELS = 48, 168


def seen(tmp_path, data):
    """The logits at the picture's positions, which any pixel changes."""
    (tmp_path / "picture").write_bytes(data)
    millrace(*ONE_IMAGE, "--image", tmp_path / "picture", "--logits-out", tmp_path / "logits")
    return (tmp_path / "logits").read_bytes()


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def noise(mode, size):
    random = np.random.default_rng(size)
    rgba = Image.fromarray(random.integers(0, 256, (size[1], size[0], 4), np.uint8))
    return Image.frombytes(mode, size, rgba.tobytes()) if mode == "CMYK" else rgba.convert(mode)


def as_prepared(data):
    """An opaque RGB picture that needs no resizing."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    width, height = image.size
    patches = max(1, width // 14) * max(1, height // 14)
    scale = min(1, math.sqrt(MOST_PATCHES / patches), MOST_SIDE_PIXELS / width, MOST_SIDE_PIXELS / height)
    image = image.resize((max(1, int(width * scale)), max(1, int(height * scale))), Image.Resampling.BICUBIC)
    if image.mode == "RGB":
        return saved(Image.fromarray(np.array(image)))
    rgba = np.array(image.convert("RGBA"), np.float32)
    rows, columns = np.indices(rgba.shape[:2]) // 8
    board = np.where((rows + columns) % 2 == 0, 255, 180).astype(np.float32)[..., None]
    alpha = rgba[..., 3:] / np.float32(255)
    return saved(Image.fromarray((alpha * rgba[..., :3] + (1 - alpha) * board).astype(np.uint8)))


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return {"exif": exif.tobytes()}


ANIMATED = {"save_all": True, "append_images": [noise("RGB", (241, 99)).rotate(180)]}
KINDS = {
    "png-1-bit": ("1", "PNG", {}),
    "png-1-bit-key": ("1", "PNG", {"transparency": 0}),
    "png-grey-key": ("L", "PNG", {"transparency": 128}),
    "png-grey-alpha": ("LA", "PNG", {}),
    "png-palette": ("P", "PNG", {}),
    "png-turned": ("RGBA", "PNG", turned(5)),
    "png-animated": ("RGB", "PNG", ANIMATED),
    "jpeg-444": ("RGB", "JPEG", {"subsampling": 0}),
    "jpeg-cmyk": ("CMYK", "JPEG", {}),
    "jpeg-rgb": ("RGB", "JPEG", {"keep_rgb": True}),
    "jpeg-with-a-second-picture": ("RGB", "MPO", ANIMATED),
    "webp": ("RGB", "WEBP", {}),
    "webp-alpha": ("RGBA", "WEBP", {}),
    "webp-lossless-turned": ("RGBA", "WEBP", {"lossless": True} | turned(8)),
    "webp-animated": ("RGB", "WEBP", ANIMATED),
    "gif-interlaced": ("P", "GIF", {"interlace": True}),
    "gif-transparent": ("P", "GIF", {"transparency": 3, "interlace": False}),
    "gif-grey": ("L", "GIF", {"optimize": False}),
    "gif-animated": ("RGB", "GIF", ANIMATED),
} | {f"jpeg-turned-{number}": ("RGB", "JPEG", turned(number)) for number in range(2, 10)}


@pytest.mark.parametrize("name", KINDS)
def test_a_file_gives_pillows_pixels(tmp_path, name):
    mode, kind, options = KINDS[name]
    data = saved(noise(mode, (241, 99)), kind, **options)
    assert seen(tmp_path, data) == seen(tmp_path, as_prepared(data))


def test_a_very_tall_picture_is_resized_in_pillows_order(tmp_path):
    data = saved(noise("RGB", (5, 520)))
    assert seen(tmp_path, data) == seen(tmp_path, as_prepared(data))


def test_a_scan_with_16_bits_keeps_its_high_bytes(tmp_path):
    levels = np.random.default_rng(1).integers(0, 65536, (20, 30), np.uint16)
    high_bytes = Image.fromarray((levels >> 8).astype(np.uint8))
    assert seen(tmp_path, saved(Image.fromarray(levels))) == seen(tmp_path, saved(high_bytes))


@pytest.mark.parametrize("name", ["rgb.png", "photo.jpg", "alpha.webp", "frames.gif"])
def test_what_follows_a_picture_is_ignored(tmp_path, name):
    data = (PICTURES / name).read_bytes()
    assert seen(tmp_path, data + b"a phone's video") == seen(tmp_path, data)


def claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + zlib.crc32(header).to_bytes(4) + saved(noise("RGB", (1, 1)))[33:]


def jpeg_claiming(width, height):
    data = saved(noise("RGB", (8, 8)), "JPEG")
    start = data.index(b"\xff\xc0") + 5
    return data[:start] + struct.pack(">HH", height, width) + data[start + 4 :]


REFUSED = {
    "heic": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
    "avif": (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1miaf", "AVIF"),
    "tiff": (saved(noise("RGB", (3, 3)), "TIFF"), "TIFF"),
    "bmp": (saved(noise("RGB", (3, 3)), "BMP"), "BMP"),
    "pdf": (b"%PDF-1.4", "PDF"),
    "svg": (b'<svg xmlns="http://www.w3.org/2000/svg"/>', "SVG"),
    "text": (b"Dear diary", "PNG"),
    "empty": (b"", "empty"),
    "cut-webp": ((PICTURES / "alpha.webp").read_bytes()[:200], "damaged"),
    "cut-gif": (saved(noise("L", (50, 50)), "GIF")[:1500], "damaged"),
    "huge-png": (claiming(20000, 20000), "20000 x 20000"),
    "huge-jpeg": (jpeg_claiming(65000, 65000), "65000 x 65000"),
    "huge-gif": (b"GIF89a\xff\xff\xff\xff" + (PICTURES / "frames.gif").read_bytes()[10:], "65535 x 65535"),
    "beyond-the-budget": (claiming(13000, 13000), "raise --memory"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_another_format_damage_and_too_many_pixels_are_refused_by_name(tmp_path, name):
    data, cause = REFUSED[name]
    (tmp_path / "it.png").write_bytes(data)
    line = refusal(*ONE_IMAGE, "--memory", "400MB", "--image", tmp_path / "it.png")
    assert "it.png" in line and cause in line
