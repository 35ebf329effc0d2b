"""Quantizes corpus models with onnxruntime, converts them, and prints what became of size and speed.

python benchmarks/quantized_sources.py CORPUS [--only NAME] [--to tflite coreml]
"""

import argparse
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import nbconvert_kit as nk
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.formats import registry


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self._samples: Iterator[Feeds] = iter([feeds])

    def get_next(self) -> Feeds | None:
        return next(self._samples, None)


def static(source: Path, result: Path, feeds: Feeds) -> None:
    quantization.quantize_static(source, result, Calibration(feeds), per_channel=True, reduce_range=True)


def dynamic(source: Path, result: Path, feeds: Feeds) -> None:
    quantization.quantize_dynamic(source, result, per_channel=True, reduce_range=True)


def in_blocks(source: Path, result: Path, feeds: Feeds) -> None:
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(result))


CASES: dict[str, tuple[str, Callable[[Path, Path, Feeds], None]]] = {
    "qdq": ("mobilenetv2", static),
    "dynamic": ("minilm", dynamic),
    "blocks": ("minilm", in_blocks),
}


def measure(name: str, corpus: Path, targets: list[str], folder: Path) -> None:
    model_name, quantize = CASES[name]
    [path] = (corpus / model_name).glob("*.onnx")
    recorded = np.load(corpus / model_name / "io.npz")
    feeds = {key.removeprefix("in:"): recorded[key] for key in recorded.files if key.startswith("in:")}
    quantize(path, folder / f"{name}.onnx", feeds)
    source = nk.load(folder / f"{name}.onnx")
    for target in targets:
        result = source.convert(target, samples=feeds)
        own_feeds = {spec.name: feeds[spec.name].astype(spec.dtype) for spec in result.inputs}
        seconds = registry.runtime(result.file).latency(own_feeds) if target == "tflite" else None
        source_seconds = registry.runtime(source.file).latency(feeds) if seconds else None
        speed = f", latency {seconds / source_seconds:.2f}" if seconds and source_seconds else ""
        size = result.file.size / source.file.size
        print(f"{model_name} {name} to {target}: {result.comparison.verdict}, size {size:.2f}{speed}")
        print(f"    {result.comparison.reason}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--to", nargs="+", default=["tflite", "coreml", "tensorrt"])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            measure(name, arguments.corpus, arguments.to, Path(folder))


if __name__ == "__main__":
    main()
