import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.onnx_text import normal, parsed

import nbconvert_kit as nk
from nbconvert_kit.api.samples import samples_for

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("o'clock $HOME")
    for number in range(4):
        pixels = np.random.default_rng(number).integers(0, 256, (30, 45, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def model():
    text = "g (float[1, 3, 8, 8] image) => (float[1, 4, 6, 6] y) { y = Conv (image, w) }"
    return nk.load(parsed(text, w=normal(4, 3, 3, 3)))


def first_fed(model, samples):
    [value] = next(iter(samples_for(model, samples, calibrates=True))).values()
    return value[0].transpose(1, 2, 0)


def resized(folder, height, width):
    photo = Image.open(folder / "0.png").resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(photo, np.float32)


def test_photos_are_prepared_as_asked(model, folder):
    step = 1.01 / 255 / min(STD)
    cropped = (resized(folder, 12, 18)[2:10, 5:13] / 255 - MEAN) / STD
    photos = nk.photos(folder, size=12, crop=8, mean=MEAN, std=STD)
    np.testing.assert_allclose(first_fed(model, photos), cropped, atol=step)
    np.testing.assert_allclose(next(iter(photos)), cropped, atol=step)

    filled = first_fed(model, nk.photos(folder, crop=True, scale=1))
    np.testing.assert_allclose(filled, resized(folder, 8, 12)[:, 2:10], atol=1)
    caffe = first_fed(model, nk.photos(photos.files, scale=1, mean=[104, 117, 123], color="BGR"))
    np.testing.assert_array_equal(caffe, resized(folder, 8, 8)[..., ::-1] - [104, 117, 123])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mean": [123, 117, 104]}, "add `scale=1`"),
        ({"std": 0}, "can't be 0"),
        ({"mean": [0.5, 0.5]}, "one for each channel"),
        ({"mean": [0.5] * 4}, "4 numbers, for photos with 3"),
        ({"size": 8, "crop": 9}, "too large"),
        ({"size": (8, 8, 3)}, r"\(height, width\)"),
        ({"size": 9}, r"the model takes float32\[1, 3, 8, 8\]"),
        ({"color": "hsv"}, "one of 'rgb'"),
        ({"color": "gray"}, "Leave `color` out"),
    ],
)
def test_wrong_settings_are_refused(model, folder, options, words):
    with pytest.raises(nk.ModelError, match=words):
        first_fed(model, nk.photos(folder, **options))


def test_calibrating_on_a_guess_is_refused_with_lines_that_work(model, folder):
    with pytest.raises(nk.ModelError, match=r"nk\.photos"):
        nk.tradeoffs(model, "onnx", "int8", samples=folder)
    with pytest.raises(nk.ModelError) as refusal:
        model.convert("onnx", precision="int8", samples=folder)
    lines = re.findall(r"samples = nk\.photos.*", str(refusal.value))
    assert len(lines) == 4
    for line in lines:
        scope = {"nk": nk, "model": model}
        exec(line, scope)
        small = model.convert("onnx", precision="int8", samples=scope["samples"])
        assert small.comparison.verdict == "agrees"
    exec(small.history[-1].code, scope := {"nk": nk, "model": model})
    assert scope["model"].file.size == small.file.size


@pytest.mark.parametrize(
    ("numbers", "white"),
    [
        ({"mean": 127.5, "scale": 1 / 127.5}, 255),
        ({"scale": 1 / 255}, 255),
        ({"mean": [104, 117, 123], "reverse_channels": True}, 255),
        ({"mean": MEAN, "scale": 1 / np.array(STD)}, 1),
        ({"reverse_channels": True}, None),
    ],
)
def test_a_folder_follows_preprocessing_that_was_built_in(model, folder, numbers, white):
    patched = model.patch(nk.fixes.preprocess("image", **numbers), nk.fixes.rename("image", "x"), check=False)
    if white is None:
        with pytest.raises(nk.ModelError, match=r"nk\.photos"):
            first_fed(patched, folder)
        return
    for samples in (folder, nk.photos(folder, size=8)):
        np.testing.assert_allclose(
            first_fed(patched, samples), resized(folder, 8, 8) * white / 255, rtol=1e-6
        )


def test_a_folder_goes_through_the_models_own_processor(model, folder):
    def processor(images):
        return {"image": np.asarray(images, np.float32)[None, :8, :8].transpose(0, 3, 1, 2) - 7}

    loaded = replace(model, change=replace(model.change, preprocessor=processor))
    expected = np.asarray(Image.open(folder / "0.png"), np.float32)[:8, :8] - 7
    np.testing.assert_array_equal(first_fed(loaded, folder), expected)


def test_a_folder_follows_an_image_input(model, folder):
    images = {"image": {"scale": 1 / 127.5, "bias": [-1, -0.5, 0], "color": "BGR"}}
    [feeds, *_] = samples_for(model, folder, calibrates=True, images=images)
    expected = resized(folder, 8, 8)[..., ::-1] / 127.5 + [-1, -0.5, 0]
    np.testing.assert_allclose(feeds["image"][0].transpose(1, 2, 0), expected, atol=1e-6)
