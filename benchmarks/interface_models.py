"""The seeded models and samples that `interfaces.py` times, in two sizes."""

import shutil
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

import nbconvert_kit as nk

CLASSES = 10
PHOTOS = 16
WORDS = ("[UNK]", "the", "train", "leaves", "at", "seven")


class Size(NamedTuple):
    width: int
    layers: int
    image_side: int
    vocabulary: int


SIZES = {"small": Size(64, 2, 96, 256), "large": Size(768, 4, 224, 8192)}


def write(size_name: str, destination: str) -> None:
    """The folder appears only once it is whole."""
    size, folder = SIZES[size_name], Path(f"{destination}.unfinished")
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    keras.utils.set_random_seed(0)
    transformers.logging.disable_progress_bar()
    folder.mkdir(parents=True)
    _write_classifier(size, folder)
    _write_photos(size, folder)
    _write_language_model(size, folder / "language_model")
    _write_program(size, folder / "program.pt2")
    _write_stateful(size, folder / "stateful.keras")
    _write_darknet(size, folder / "darknet.cfg")
    folder.rename(destination)


def _transformer_sizes(size: Size) -> dict[str, int]:
    return {
        "hidden_size": size.width,
        "intermediate_size": 4 * size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.width // 32,
    }


def _write_classifier(size: Size, folder: Path) -> None:
    """A vision transformer, as a Hugging Face folder and as ONNX, and the names of its classes."""
    labels = [f"class {number}" for number in range(CLASSES)]
    (folder / "labels.txt").write_text("\n".join(labels))
    config = transformers.ViTConfig(
        image_size=size.image_side,
        patch_size=32,
        id2label=dict(enumerate(labels)),
        **_transformer_sizes(size),
    )
    module = transformers.ViTForImageClassification(config)
    module.save_pretrained(folder / "classifier")
    example = torch.rand(1, 3, size.image_side, size.image_side)
    nk.load(module, inputs=example).save(folder / "classifier.onnx")


def _write_photos(size: Size, folder: Path) -> None:
    random = np.random.default_rng(0)
    (folder / "photos").mkdir()
    for number in range(PHOTOS):
        patches = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
        patches.resize((size.image_side,) * 2).save(folder / "photos" / f"{number:02}.png")
    np.save(folder / "truth.npy", np.arange(PHOTOS) % CLASSES)


def _write_language_model(size: Size, folder: Path) -> None:
    words = [*WORDS, *map(str, range(len(WORDS), size.vocabulary))]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    config = transformers.LlamaConfig(vocab_size=len(words), eos_token_id=None, **_transformer_sizes(size))
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def _write_program(size: Size, path: Path) -> None:
    layer = torch.nn.TransformerEncoderLayer(size.width, size.width // 32, 4 * size.width, batch_first=True)
    module = torch.nn.TransformerEncoder(layer, size.layers).eval()
    torch.export.save(torch.export.export(module, (torch.rand(1, 16, size.width),)), path)


def _write_stateful(size: Size, path: Path) -> None:
    layers = [keras.layers.LSTM(size.width, stateful=True, return_sequences=True) for _ in range(size.layers)]
    keras.Sequential([keras.Input((4, size.width), batch_size=1), *layers]).save(path)


def _write_darknet(size: Size, path: Path) -> None:
    """Strided convolutions. The weights' file is a header, and then each layer's biases and filters."""
    random = np.random.default_rng(0)
    sections = [f"[net]\nwidth={size.image_side // 4}\nheight={size.image_side // 4}\nchannels=3"]
    weights = [np.array([0, 2, 0, 0, 0], np.int32)]
    channels = 3
    for _ in range(size.layers + 1):
        sections.append(f"[convolutional]\nfilters={size.width}\nsize=3\nstride=2\npad=1\nactivation=leaky")
        fan_in = 9 * channels
        weights.append(random.normal(0, fan_in**-0.5, size.width * (1 + fan_in)).astype(np.float32))
        channels = size.width
    path.write_text("\n\n".join(sections))
    path.with_suffix(".weights").write_bytes(b"".join(array.tobytes() for array in weights))
