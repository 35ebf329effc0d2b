"""ONNX's random operators. The result has the same distribution, and other numbers."""

from collections.abc import Sequence

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.from_onnx.arithmetic import convert_to
from nbconvert_kit.lowering.from_onnx.registry import rule, single_number
from nbconvert_kit.lowering.graph import BOOL, FLOAT, Dim, UnsupportedError, Value


def _noise(shape: Sequence[Dim], seed: float | None, *, normal: bool = False) -> Value:
    if seed is not None:
        raise UnsupportedError("has a seed, whose numbers no other runtime can repeat")
    return ops.random(shape=shape, normal=normal)


@rule("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _noise(shape if like is None else like.shape, seed, normal=True) * scale + mean


@rule("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _noise(shape if like is None else like.shape, seed) * (high - low) + low


@rule("Bernoulli")
def bernoulli(chance: Value, *, dtype: int = 1, seed: float | None = None) -> Value:
    return convert_to(_noise(chance.shape, seed) < chance, dtype)


@rule("Dropout")
def dropout(
    x: Value,
    ratio: Value | float | None = None,
    training: Value | bool = False,
    *,
    seed: int | None = None,
    is_test: int = 0,
) -> list[Value]:
    ratio = 0.5 if ratio is None else ratio
    if not single_number(training) or not single_number(ratio):
        return [x, ops.full(x.shape, True, BOOL)]
    kept = _noise(x.shape, seed) >= single_number(ratio)
    return [x * ops.cast(kept, FLOAT) * (1 / (1 - single_number(ratio))), kept]
