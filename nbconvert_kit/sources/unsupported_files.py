"""Names the files that people take for a model, and what to do about each."""

import re
import zipfile
from pathlib import Path

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import first_bytes
from nbconvert_kit.core.text import byte_size
from nbconvert_kit.formats import registry

HEAD_BYTES = 4096
WHAT_IS_READ = (
    "ONNX, TFLite, Core ML, Keras, TensorFlow, TensorFlow.js, Caffe, Darknet and MXNet models can be read, "
    "and PyTorch modules, programs and transformers models."
)

_PYTORCH = (
    "is a PyTorch pickle, and opening it would run code from it. If you trust it, build the module with "
    "torch and pass that: nk.load(module, inputs=example_tensor)."
)
_UFF = (
    "is a UFF file. UFF ended with TensorRT 8.6, and ONNX is now the way in. Load the TensorFlow or Keras "
    'model that it was made from, and call convert("tensorrt").'
)
_WEIGHTS = "holds weights without an architecture. Build the model in its framework, and pass that object."
_ENGINE = "is a TensorRT engine, compiled for one GPU. Load the ONNX model that it was built from."
_CNTK = (
    "is a CNTK model, which can't be read. Export it where CNTK 2.7 runs (Python 3.6 at the newest), and "
    'load the result: cntk.load_model(path).save("model.onnx", format=cntk.ModelFormat.ONNX).'
)
_EXPORT = "which can't be read. Export the model to ONNX with its own tools, or load what it was made from."

_LFS_POINTER = re.compile(rb"\W*version https://git-lfs(?:.*?size (\d{1,18}))?", re.DOTALL)
_WEB_PAGE = re.compile(r"(<\?xml[^>]*>\s*|<!--[^>]*>\s*)*<(!doctype html|html|head|body|error)\b")
_BY_HEAD = {
    rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19": _PYTORCH,
    rb"\x80[\x02-\x05][\x95c}(\]]": (
        "is a Python pickle, and opening it would run code from it. "
        "If you trust it, unpickle it yourself and pass the model object."
    ),
    rb'.{4}\0{4}\{\s*"': (
        f"is a safetensors file, which {_WEIGHTS} If a config.json lies beside it, load the folder."
    ),
    rb"\x93NUMPY": "is a NumPy array and no model. To feed it to one, pass it as `samples`.",
    rb"\xff\xfe.\0|\xfe\xff\0": "is text in UTF-16, as PowerShell's `>` writes it. Save it as UTF-8.",
    rb"GGUF": f"is a GGUF file for llama.cpp, {_EXPORT}",
    rb".{4}ORTM": f"is in onnxruntime's ORT format, {_EXPORT}",
    rb".{4}ET\d\d": f"is an ExecuTorch program, {_EXPORT}",
    rb"7767517\s": f"is an ncnn model, {_EXPORT}",
    rb"(<\?xml[^>]*>\s*)?<net\b": f"is an OpenVINO model, {_EXPORT}",
    rb"ftrt|ptrt": _ENGINE,
    rb"B\0C\0N\0\0\0": _CNTK,
    rb"\x08.\x12.{1,5}\n.(primitive_functions|inputs|root|uid|type|name|version|state)\x12": _CNTK,
    rb"\x08.\x10.*(tensorflow_extension|custom_plugin)": _UFF,
    rb"\x89PNG|\xff\xd8\xff": "is an image and no model. To feed it to one, pass its folder as `samples`.",
    rb"7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd": "is a 7z, RAR or Zstandard archive. Unpack it first.",
}
_BY_SUFFIX = {
    ".uff": _UFF,
    **dict.fromkeys((".cntk", ".cmf", ".dnn"), _CNTK),
    **dict.fromkeys((".engine", ".plan", ".trt"), _ENGINE),
    **dict.fromkeys((".pdmodel", ".pdiparams"), f"is a PaddlePaddle model, {_EXPORT}"),
    **dict.fromkeys((".data", ".onnx_data"), "holds only a model's weights. Load the .onnx file beside it."),
    ".mil": "is part of a compiled Core ML model. Load the .mlpackage or .mlmodel that it was made from.",
}
MODEL_SUFFIXES = {
    *registry.SUFFIXES,
    *_BY_SUFFIX,
    ".pt",
    ".pth",
    ".pkl",
    ".safetensors",
    ".gguf",
    ".ort",
    ".pte",
}
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz")


def refuse_placeholder(path: Path, label: str) -> None:
    """Refuse what a failed download leaves in a model's place."""
    head = first_bytes(path, HEAD_BYTES)
    if not head:
        raise ModelError(f"{label} is empty (0 bytes). Download or export it again.")
    refuse_pointer(path, label)
    text = head.decode("utf-8-sig", errors="replace").lstrip().lower()
    if _WEB_PAGE.match(text):
        raise ModelError(
            f"{label} is a web page (HTML), not a model. Download the file itself, by its raw or download "
            "link and logged in if need be. A folder's URL must end in a slash."
        )


def refuse_pointer(path: Path, label: str) -> None:
    pointer = _LFS_POINTER.match(first_bytes(path, HEAD_BYTES))
    if pointer:
        size = f" of {byte_size(int(pointer[1]))}" if pointer[1] else ""
        raise ModelError(
            f"{label} is a Git LFS pointer, not the file{size} that it stands for. "
            "Run `git lfs install && git lfs pull` in its repository."
        )


def refuse_known(path: Path, label: str) -> None:
    head = first_bytes(path, HEAD_BYTES)
    causes = (cause for pattern, cause in _BY_HEAD.items() if re.match(pattern, head, re.DOTALL))
    cause = next(causes, None) or _cause_in_zip(path) or _BY_SUFFIX.get(path.suffix.lower())
    if cause:
        raise ModelError(f"{label} {cause}")


def unknown(path: Path, label: str) -> ModelError:
    name = registry.SUFFIXES.get(path.suffix.lower())
    if name:
        return ModelError(
            f"{label} is named like a model for {registry.TITLES[name]}, but its content is not one: it is "
            "truncated, damaged, encrypted or something else. Download or export it again."
        )
    return ModelError(f"{label} is not a model in a known format. {WHAT_IS_READ}")


def _cause_in_zip(path: Path) -> str | None:
    if not first_bytes(path, HEAD_BYTES).startswith(b"PK") or not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return _PYTORCH
    if names and all(name.endswith(".npy") for name in names):
        return f"is a NumPy archive, which at most {_WEIGHTS}"
    return None
