"""Runs Caffe and Darknet files in OpenCV. But for `Model.native`, these functions are called in a worker."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.core.profiling import median_seconds
from nbconvert_kit.core.specs import Feeds, Results

Net = Any
"""A `cv2.dnn.Net`."""

USE_A_RECORDING = "To check against outputs that you captured in the model's own framework, use nk.recorded."


def read_net(format: str, description: Path, weights: Path) -> Net:
    dnn = _opencv().dnn
    read = dnn.readNetFromCaffe if format == "caffe" else dnn.readNetFromDarknet
    with _explained():
        return read(str(description), str(weights))


def run(
    format: str,
    description: Path,
    weights: Path,
    calls: Sequence[Feeds],
    layers: Sequence[str],
    *,
    optimized: bool,
) -> list[Results]:
    """For each call, the first output of each of these layers."""
    net = read_net(format, description, weights)
    if not optimized:
        net.enableFusion(False)
        net.enableWinograd(False)
    results = []
    for feeds in calls:
        progress.checkpoint()
        results.append(_forward(net, feeds, layers))
    return results


def latency(format: str, description: Path, weights: Path, feeds: Feeds, layers: Sequence[str]) -> float:
    net = read_net(format, description, weights)
    cv2 = _opencv()
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        return median_seconds(lambda: _forward(net, feeds, layers))
    finally:
        cv2.setNumThreads(threads)


def _forward(net: Net, feeds: Feeds, layers: Sequence[str]) -> Results:
    with _explained():
        for name, value in feeds.items():
            # A plain array of three axes would be taken for an image with its channels last.
            net.setInput(_opencv().Mat(np.ascontiguousarray(value), wrap_channels=False), name)
        outputs = net.forward(list(layers)) if layers else []
    # The next call may write into the same memory.
    return {layer: np.array(value) for layer, value in zip(layers, outputs, strict=True)}


def _opencv() -> ModuleType:
    missing = UnavailableError(
        f'Caffe and Darknet models run in OpenCV 4: pip install "nbconvert-kit[opencv]". {USE_A_RECORDING}'
    )
    try:
        import cv2
    except ImportError as error:
        raise missing from error
    if not hasattr(cv2.dnn, "readNetFromCaffe"):  # OpenCV 5 reads neither format
        raise missing
    return cv2


@contextmanager
def _explained() -> Iterator[None]:
    """OpenCV is not the format's own runtime, so what it refuses may be a sound model."""
    try:
        yield
    except _opencv().error as error:
        detail = " ".join(str(error).split())
        raise UnavailableError(f"OpenCV can't run this model ({detail}). {USE_A_RECORDING}") from None
