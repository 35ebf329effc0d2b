"""The pretrained models that benchmarks/shrinking.py shrinks, and real inputs for them."""

import functools
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from peers import environment
from PIL import Image, ImageDraw, ImageFont

CALIBRATION_SAMPLES = 64
JUDGED_SAMPLES = 48
PHOTOS = (
    *("astronaut.png", "brick.png", "chelsea.png", "coins.png", "hubble_deep_field.jpg", "ihc.png"),
    *("motorcycle_left.png", "grass.png", "retina.jpg"),
)
UNSEEN_PHOTOS = ("camera.png", "coffee.png", "rocket.jpg")
"""Half of the judged samples come from these, of which calibration sees no part."""
IMAGENET = {"mean": (123.7, 116.3, 103.5), "std": (58.4, 57.1, 57.4)}
TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
"""The Python language reference, which comes with Python under the PSF licence."""


@dataclass(frozen=True)
class ImageModel:
    path: str
    """In the corpus, or else in the folder of public models."""
    input: str
    shape: tuple[int, int, int, int]
    mean: float | tuple[float, ...] = 0.0
    std: float | tuple[float, ...] = 1.0
    reads_text: bool = False

    def samples(self, *, judged: bool) -> np.ndarray:
        """Random crops, stacked along a new axis."""
        random = np.random.default_rng(judged)
        if judged:
            names = _repeated(PHOTOS, JUDGED_SAMPLES // 2) + _repeated(UNSEEN_PHOTOS, JUDGED_SAMPLES // 2)
        else:
            names = _repeated(PHOTOS, CALIBRATION_SAMPLES)
        return np.stack([self._sample(_photo(name), random) for name in names])

    def _sample(self, photo: Image.Image, random: np.random.Generator) -> np.ndarray:
        is_channels_first = self.shape[1] == 3
        height, width = self.shape[2:] if is_channels_first else self.shape[1:3]
        share = random.uniform(0.4, 1.0)
        left, top = random.uniform(0, 1 - share, 2) * photo.size
        box = (left, top, left + share * photo.width, top + share * photo.height)
        crop = photo.resize((width, height), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.reads_text:
            _write_lines(crop, random)
        pixels = np.atleast_3d(crop.convert("L") if self.shape[3] == 1 else crop)
        values = ((pixels - np.array(self.mean)) / self.std).astype(np.float32)
        return (values.transpose(2, 0, 1) if is_channels_first else values)[None]


MODELS = {
    "resnet50": ImageModel("resnet50/model.onnx", "pixel_values", (1, 3, 224, 224), **IMAGENET),
    "dinov2_small": ImageModel("dinov2_small/model.onnx", "pixel_values", (1, 3, 224, 224), **IMAGENET),
    "yolov8n": ImageModel("yolov8n/model.onnx", "images", (1, 3, 320, 320), std=255),
    "ppocr_det": ImageModel("ppocr_det/model.onnx", "x", (1, 3, 320, 640), **IMAGENET, reads_text=True),
    "pose_cpm": ImageModel("pose_cpm/model.tflite", "image", (1, 192, 192, 3)),
    "face_detector": ImageModel("face_detector/version-RFB-320.onnx", "input", (1, 3, 240, 320), 127, 128),
    "yolo_fastest": ImageModel("yolo_fastest/yolo-fastest-1.1.cfg", "data", (1, 3, 320, 320), std=255),
    "mobileface": ImageModel(
        "mobileface/MobileFace_Identification_V3-symbol.json", "data", (1, 3, 112, 112), std=255
    ),
    "blazeface": ImageModel("tfjs/blazeface-front.json", "input", (1, 128, 128, 3), 127.5, 127.5),
    "mlperf_resnet": ImageModel("mlperf_resnet/pretrainedResnet.tflite", "input_1", (1, 32, 32, 3)),
}


def _repeated(names: Sequence[str], count: int) -> list[str]:
    return [names[number % len(names)] for number in range(count)]


@functools.cache
def _photo_folder() -> Path:
    code = "import skimage.data; print(skimage.data.data_dir)"
    python = environment("ai-edge-quantizer") / "python"
    return Path(subprocess.check_output([python, "-c", code], text=True).strip())


@functools.cache
def _photo(name: str) -> Image.Image:
    return Image.open(_photo_folder() / name).convert("RGB")


def _write_lines(picture: Image.Image, random: np.random.Generator) -> None:
    draw = ImageDraw.Draw(picture)
    for top in range(10, picture.height - 40, 50):
        start = random.integers(len(TEXT) - 40)
        font = ImageFont.load_default(int(random.integers(14, 32)))
        place = (int(random.integers(picture.width // 2)), top)
        draw.text(place, TEXT[start : start + 30], "black", font, stroke_width=1, stroke_fill="white")
