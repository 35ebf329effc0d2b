"""ONNX's Fourier transforms, as products with constant matrices, which every accelerator runs."""

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.from_onnx.products import matmul
from nbconvert_kit.lowering.from_onnx.registry import Setting, rule, single_number
from nbconvert_kit.lowering.graph import FLOAT, UnsupportedError, Value, constant
from nbconvert_kit.lowering.sizes import fixed

LONGEST_TRANSFORM = 8192
"""The matrix grows with the square of the length."""


def _matrix(given: int, parts: int, length: int, *, inverse: bool, onesided: bool) -> Array:
    """[given, parts, results, result parts]: the transform of each unit signal, real or imaginary."""
    if max(given, length) > LONGEST_TRANSFORM:
        raise UnsupportedError(f"is longer than {LONGEST_TRANSFORM} points")
    units = np.eye(given)[:, None, :] * np.array([1, 1j])[:parts, None]
    if inverse and onesided:
        return np.fft.irfft(units, length)[..., None].astype(FLOAT)
    spectrum = np.fft.ifft(units, length) if inverse else np.fft.fft(units, length)
    if onesided:
        spectrum = spectrum[..., : length // 2 + 1]
    return np.stack([spectrum.real, spectrum.imag], -1).astype(FLOAT)


@rule("DFT")
def dft(
    x: Value,
    length: Value | None = None,
    axis: Setting = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Value:
    if axis is None:
        axis = 1 if opset < 20 else -2
    axis = single_number(axis) % x.rank
    given = fixed(x.shape[axis])
    if length is not None:
        points = single_number(length)
    elif inverse and onesided:
        points = 2 * (given - 1)
    else:
        points = given
    matrix = _matrix(given, fixed(x.shape[-1]), points, inverse=bool(inverse), onesided=bool(onesided))
    signals = ops.flatten(ops.move_axis(x, axis, -2), x.rank - 2)
    y = matmul(signals, constant(matrix.reshape(signals.shape[-1], -1)))
    return ops.move_axis(ops.reshape(y, (*y.shape[:-1], *matrix.shape[2:])), -2, axis)


@rule("STFT")
def stft(
    x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    x = x if x.rank == 3 else ops.unsqueeze(x, 2)
    points = single_number(length) if window is None else fixed(window.shape[0])
    matrix = _matrix(points, fixed(x.shape[2]), points, inverse=False, onesided=bool(onesided))
    filters = constant(matrix.reshape(*matrix.shape[:2], -1).transpose(2, 1, 0))
    filters = filters if window is None else filters * window
    frames = ops.conv(
        ops.transpose(x, (0, 2, 1)),
        filters,
        strides=[single_number(step)],
        dilations=[1],
        before=[0],
        after=[0],
    )
    return ops.reshape(ops.transpose(frames, (0, 2, 1)), (x.shape[0], frames.shape[2], *matrix.shape[2:]))
