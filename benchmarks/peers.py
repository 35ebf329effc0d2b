"""Sets up the peers, each in an environment of its own, and the corpus of real models."""

import os
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("NBCONVERT_KIT_BENCHMARKS", Path(__file__).with_name(".cache")))
"""Set NBCONVERT_KIT_BENCHMARKS to keep these several gigabytes elsewhere."""

REQUIREMENTS = {
    "ai-edge-quantizer": ["ai-edge-quantizer==0.10.0", "scikit-image"],
    "corpus": ["torch", "transformers", "onnx", "onnxscript", "onnxruntime", "scikit-image", "pip"],
    # It gets our PyTorch, which is half the memory of either. With a later JAX, it fails on an exact GELU.
    "litert-torch": [
        *("litert-torch==0.10.0", "torch==2.13.0", "jax==0.10.2"),
        *("transformers==5.17.*", "tensorflow", "numpy<2.6"),
    ],
    "onnx2coreml": ["onnx2coreml"],
    "onnx2tf": ["onnx2tf==2.6.9"],
    "onnx2torch": ["onnx2torch==1.5.15"],
    "onnx2tf-keras": ["onnx2tf[tensorflow]==2.6.9"],
    "polygraphy": ["polygraphy", "onnx", "onnxruntime"],
    "tf2onnx": ["tf2onnx", "tensorflow", "coremltools", "numpy<2.6"],
}


def environment(peer: str) -> Path:
    """The folder that holds the peer's `python` and its commands."""
    folder, uv = CACHE / peer, [sys.executable, "-m", "uv"]
    if not (folder / "ready").exists():
        subprocess.run([*uv, "venv", "--quiet", "--clear", "--python=3.12", folder], check=True)
        install = ["pip", "install", "--quiet", "--compile-bytecode", f"--python={folder}"]
        subprocess.run([*uv, *install, *REQUIREMENTS[peer]], check=True)
        (folder / "ready").touch()
    return folder / "bin"


def corpus() -> list[Path]:
    """A folder for each model, with model.onnx, io.npz and case.json. Building them takes minutes."""
    folder = CACHE / "models"
    if not (folder / "ready").exists():
        builder = Path(__file__).with_name("build_corpus.py")
        subprocess.run([environment("corpus") / "python", builder, folder], check=True)
        (folder / "ready").touch()
    return sorted(case.parent for case in folder.glob("*/case.json"))
