"""The seeded models and samples that `interfaces.py` times, in two sizes."""

import json
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

import nbconvert_kit as nk
from nbconvert_kit.core import wire

CLASSES = 10
PHOTOS = 16
WORDS = ("[UNK]", "the", "train", "leaves", "at", "seven")


class Size(NamedTuple):
    width: int
    layers: int
    image_side: int
    vocabulary: int


class Convolution(NamedTuple):
    """3 by 3, with a stride of 2 and a ReLU. The filters are [out, in, row, column]."""

    name: str
    filters: np.ndarray
    bias: np.ndarray


SIZES = {"small": Size(64, 2, 96, 256), "large": Size(768, 4, 224, 8192)}
CONVOLUTION_SIDE = 32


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
    convolutions = _convolutions(size)
    _write_script(convolutions, folder / "script.pt")
    _write_darknet(convolutions, folder / "darknet.cfg")
    _write_caffe(convolutions, folder / "caffe.prototxt")
    _write_mxnet(convolutions, folder / "mxnet-symbol.json", folder / "mxnet-0000.params")
    _write_tfjs(convolutions, folder / "tfjs.json")
    folder.rename(destination)


def _transformer_sizes(size: Size) -> dict[str, int]:
    return {
        "hidden_size": size.width,
        "intermediate_size": 4 * size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.width // 32,
    }


def _write_classifier(size: Size, folder: Path) -> None:
    """A vision transformer as a Hugging Face folder and as ONNX, with its labels and one recorded call."""
    labels = [f"class {number}" for number in range(CLASSES)]
    (folder / "labels.txt").write_text("\n".join(labels))
    config = transformers.ViTConfig(
        image_size=size.image_side,
        patch_size=32,
        id2label=dict(enumerate(labels)),
        **_transformer_sizes(size),
    )
    module = transformers.ViTForImageClassification(config).eval()
    module.save_pretrained(folder / "classifier")
    example = torch.rand(1, 3, size.image_side, size.image_side)
    nk.load(module, inputs=example).save(folder / "classifier.onnx")
    np.save(folder / "recorded_input.npy", example.numpy())
    np.save(folder / "recorded_output.npy", module(example).logits.detach().numpy())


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


def _convolutions(size: Size) -> list[Convolution]:
    """The network that TorchScript and each of the older formats hold."""
    random = np.random.default_rng(0)
    convolutions = []
    channels = 3
    for number in range(size.layers):
        filters = random.normal(0, (2 / (9 * channels)) ** 0.5, (size.width, channels, 3, 3))
        bias = random.normal(0, 0.1, size.width)
        convolutions.append(Convolution(f"conv{number}", filters.astype("<f4"), bias.astype("<f4")))
        channels = size.width
    return convolutions


def _write_script(convolutions: list[Convolution], path: Path) -> None:
    module = torch.nn.Sequential()
    for _, filters, bias in convolutions:
        layer = torch.nn.Conv2d(filters.shape[1], len(bias), 3, stride=2, padding=1)
        layer.load_state_dict({"weight": torch.from_numpy(filters), "bias": torch.from_numpy(bias)})
        module.extend([layer, torch.nn.ReLU()])
    torch.jit.script(module).save(path)


def _write_darknet(convolutions: list[Convolution], path: Path) -> None:
    sections = [f"[net]\nwidth={CONVOLUTION_SIDE}\nheight={CONVOLUTION_SIDE}\nchannels=3"]
    weights = struct.pack("<3iq", 0, 2, 0, 0)  # the version, and the images seen in training
    for _, filters, bias in convolutions:
        sections.append(f"[convolutional]\nfilters={len(bias)}\nsize=3\nstride=2\npad=1\nactivation=relu")
        weights += bias.tobytes() + filters.tobytes()
    path.write_text("\n\n".join(sections))
    path.with_suffix(".weights").write_bytes(weights)


def _write_caffe(convolutions: list[Convolution], path: Path) -> None:
    """The numbers are those of the fields in caffe.proto."""

    def field(number: int, content: bytes) -> bytes:
        return wire.header(number, len(content)) + content

    def blob(array: np.ndarray) -> bytes:
        sizes = b"".join(wire.header(0, size)[1:] for size in array.shape)  # each as a bare varint
        return field(7, field(7, field(1, sizes)) + field(5, array.tobytes()))

    lines = [f'input: "data" input_shape {{ dim: [1, 3, {CONVOLUTION_SIDE}, {CONVOLUTION_SIDE}] }}']
    weights = field(1, b"net")
    previous = "data"
    for name, filters, bias in convolutions:
        settings = f"convolution_param {{ num_output: {len(bias)} kernel_size: 3 stride: 2 pad: 1 }}"
        ends = f'bottom: "{previous}" top: "{name}"'
        lines.append(f'layer {{ name: "{name}" type: "Convolution" {ends} {settings} }}')
        lines.append(f'layer {{ name: "{name}_relu" type: "ReLU" bottom: "{name}" top: "{name}" }}')
        weights += field(100, field(1, name.encode()) + field(2, b"Convolution") + blob(filters) + blob(bias))
        previous = name
    path.write_text("\n".join(lines))
    path.with_suffix(".caffemodel").write_bytes(weights)


def _write_mxnet(convolutions: list[Convolution], symbol: Path, params: Path) -> None:
    nodes = []

    def add(op: str, name: str, *inputs: list[int], **attributes: str) -> list[int]:
        nodes.append({"op": op, "name": name, "inputs": inputs, "attrs": attributes})
        return [len(nodes) - 1, 0, 0]

    arrays = {}
    x = add("null", "data", __shape__=str((1, 3, CONVOLUTION_SIDE, CONVOLUTION_SIDE)))
    for name, filters, bias in convolutions:
        arrays.update({f"arg:{name}_weight": filters, f"arg:{name}_bias": bias})
        weights = add("null", f"{name}_weight"), add("null", f"{name}_bias")
        window = {"kernel": "(3, 3)", "stride": "(2, 2)", "pad": "(1, 1)"}
        x = add("Convolution", name, x, *weights, num_filter=str(len(bias)), **window)
        x = add("Activation", f"{name}_relu", x, act_type="relu")
    arguments = [index for index, node in enumerate(nodes) if node["op"] == "null"]
    symbol.write_text(json.dumps({"nodes": nodes, "arg_nodes": arguments, "heads": [x]}))

    content = struct.pack("<3Q", 0x112, 0, len(arrays))
    for array in arrays.values():
        content += struct.pack(f"<{1 + array.ndim}I", array.ndim, *array.shape)
        content += struct.pack("<3i", 1, 0, 0) + array.tobytes()  # on the first CPU, in float32
    content += struct.pack("<Q", len(arrays))
    for name in arrays:
        content += struct.pack("<Q", len(name)) + name.encode()
    params.write_bytes(content)


def _write_tfjs(convolutions: list[Convolution], path: Path) -> None:
    """A layers model."""
    shape = [1, CONVOLUTION_SIDE, CONVOLUTION_SIDE, 3]
    layers = [{"class_name": "InputLayer", "config": {"name": "data", "batch_input_shape": shape}}]
    arrays = {}
    for name, filters, bias in convolutions:
        window = {"kernel_size": [3, 3], "strides": [2, 2], "padding": "same"}
        config = {"name": name, "filters": len(bias), "activation": "relu", **window}
        layers.append({"class_name": "Conv2D", "config": config})
        arrays.update({f"{name}/kernel": filters.transpose(2, 3, 1, 0), f"{name}/bias": bias})
    shard = path.with_suffix(".bin")
    shard.write_bytes(b"".join(array.tobytes() for array in arrays.values()))
    entries = [{"name": name, "shape": array.shape, "dtype": "float32"} for name, array in arrays.items()]
    model = {
        "format": "layers-model",
        "modelTopology": {"class_name": "Sequential", "config": {"name": "net", "layers": layers}},
        "weightsManifest": [{"paths": [shard.name], "weights": entries}],
    }
    path.write_text(json.dumps(model))
