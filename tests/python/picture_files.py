"""Small JPEG and PNG files of every kind, and preprocessor_config.json as models publish it."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_IMAGENET = {"mean": IMAGENET["image_mean"], "deviation": IMAGENET["image_std"]}
_HALVES = {"mean": [0.5] * 3, "deviation": [0.5] * 3}
_CLIP = {"mean": [0.48145466, 0.4578275, 0.40821073], "deviation": [0.26862954, 0.26130258, 0.27577711]}

# Each file, and the `PictureSettings` that it means. tests/models holds those to Transformers.
PROCESSORS = {
    "dinov2": (
        {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}, "do_convert_rgb": True}
        | {"crop_size": {"height": 224, "width": 224}, "do_center_crop": True, "resample": 3, **IMAGENET},
        {"shortest_edge": 256, "filter": "bicubic", **_IMAGENET},
    ),
    "vit-unnamed": ({"do_normalize": True, "do_resize": True, "size": 224, **IMAGENET}, _IMAGENET),
    "vit-oblong": (
        {"image_processor_type": "ViTImageProcessorFast", "size": {"height": 40, "width": 61}, "crop_size": None},
        {"height": 40, "width": 61, **_HALVES},
    ),
    "vit-raw": (
        {"image_processor_type": "ViTImageProcessor", "size": [30, 20], "resample": 0}
        | {"do_rescale": False, "do_normalize": False},
        {"height": 30, "width": 20, "filter": "nearest", "scale": 1},
    ),
    "clip": (
        {"feature_extractor_type": "CLIPFeatureExtractor", "size": 64, "crop_size": 64},
        {"height": 64, "width": 64, "shortest_edge": 64, "filter": "bicubic", **_CLIP},
    ),
    "resnet": (
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "crop_pct": 0.9, **IMAGENET},
        {"shortest_edge": 248, "filter": "bicubic", **_IMAGENET},
    ),
    "convnext-large": (
        {"image_processor_type": "ConvNextImageProcessor", "crop_pct": None},
        {"height": 384, "width": 384, "filter": "bicubic", **_HALVES},
    ),
    "deit": (
        {"feature_extractor_type": "DeiTFeatureExtractor"},
        {"stretched": [256, 256], "filter": "bicubic", **_HALVES},
    ),
    "beit": (
        {"feature_extractor_type": "BeitFeatureExtractor", "size": 48, "crop_size": 32, "reduce_labels": False},
        {"height": 48, "width": 48, "filter": "bicubic", **_HALVES},
    ),
    "mobilenet": (
        {"image_processor_type": "MobileNetV2ImageProcessor", "resample": 1, "image_mean": 0.25},
        {"shortest_edge": 256, "filter": "lanczos", **_HALVES, "mean": [0.25] * 3},
    ),
}


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def encoded(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def exif(orientation, endian="<"):
    data = Image.Exif()
    data.endian = endian
    data[0x0112] = orientation
    return data.tobytes()


def chunk(name, data=b""):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(samples, interlaced=False, size=None, after=b""):
    """RGB of 8 or 16 bits, with what Pillow does not write."""
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    stored = samples.astype(samples.dtype.newbyteorder(">"))
    parts = [stored[y::down, x::across] for y, x, down, across in passes] if interlaced else [stored]
    rows = b"".join(b"\0" + row.tobytes() for part in parts for row in part)
    header = struct.pack(">IIBBBBB", *(size or samples.shape[1::-1]), 8 * samples.itemsize, 2, 0, 0, interlaced)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + after + chunk(b"IEND")


def of_every_kind():
    image, with_alpha = Image.fromarray(noise(13, 19)), Image.fromarray(noise(13, 19, 4))
    files = {f"{mode}.jpg": encoded(image.convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")}
    files["black-ink.jpg"] = encoded(Image.frombytes("CMYK", (19, 13), with_alpha.tobytes()), "JPEG")
    files["progressive.jpg"] = encoded(image, "JPEG", progressive=True, subsampling=0)
    files["restarts.jpg"] = encoded(image, "JPEG", restart_marker_blocks=1, subsampling=1)
    files["dot.jpg"] = encoded(noise(1, 1), "JPEG")
    files |= {f"{mode}.png": encoded(image.convert(mode), "PNG") for mode in ("RGB", "L", "1", "P")}
    files |= {f"{mode}.png": encoded(with_alpha.convert(mode), "PNG") for mode in ("RGBA", "LA")}
    files["clear-palette.png"] = encoded(image.quantize(4), "PNG", transparency=bytes([0, 100, 255, 200]))
    files["clear-colour.png"] = encoded(image, "PNG", transparency=image.getpixel((0, 0)))
    files["interlaced.png"] = png(noise(13, 19), interlaced=True)
    files["deep.png"] = png(noise(13, 19, 6).view(np.uint16))
    files["exif-last.png"] = png(noise(13, 19), after=chunk(b"eXIf", exif(6)[6:]))
    for orientation in range(10):  # the first and the last mean nothing
        files[f"turn{orientation}.jpg"] = encoded(image, "JPEG", exif=exif(orientation, "<>"[orientation % 2]))
        files[f"turn{orientation}.png"] = encoded(noise(70, 3), "PNG", exif=exif(orientation))
    return files
