"""The shapes of each operator's results.

A rule returns a tuple of sizes, in which None is a size that it can't tell, or a Fact, or a list of
those. It may assume that ranks and constants are known: if it fails, nothing is known.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from nbconvert_kit.hub.tensorflow.analysis.facts import (
    Described,
    Dim,
    Fact,
    Free,
    Known,
    Sizes,
    Table,
    is_static,
    sizes_of,
)
from nbconvert_kit.hub.tensorflow.analysis.geometry import broadcast, cuts, einsum_terms, python_slice
from nbconvert_kit.hub.tensorflow.analysis.values import range_length
from nbconvert_kit.hub.tensorflow.graph import Attributes, Shape

rule = Table()

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv Invert
IsFinite IsInf IsNan LeakyRelu Log Log1p LogicalNot Neg Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid
Sign Sin Sinh Softplus Softsign Sqrt Square Tan Tanh"""
BINARY = """Add AddV2 AddN Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Div DivNoNan Equal FloorDiv
FloorMod Greater GreaterEqual LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan
NotEqual Pow RealDiv RightShift SelectV2 SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlogy
Complex"""
_SHAPE_KEEPING = """BatchNormWithGlobalNormalization Bucketize
BiasAdd BiasAddV1 Softmax LogSoftmax LRN Cumsum Cumprod ReverseV2 ReverseSequence Roll
MatrixBandPart TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin
InvertPermutation FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
FFT FFT2D FFT3D IFFT IFFT2D IFFT3D Angle Conj
Dequantize ComplexAbs Real Imag Assign AssignAdd AssignSub LoopCond"""
# These have no translation. Their shapes let a refusal say where to cut.
_UNTRANSLATED_SHAPE_KEEPING = """Digamma Lgamma Erfinv Ndtri AsString StringLower StringStrip StringToNumber
StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StaticRegexReplace AdjustContrastv2
AdjustHue AdjustSaturation RGBToHSV HSVToRGB"""
_HIGHEST_RANK = 64


@rule("Fill RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal Empty")
@rule("StatelessRandomUniform StatelessRandomUniformV2 StatelessRandomNormal StatelessRandomNormalV2")
@rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def described(shape: Known, *_: Known) -> Described:
    """The shape that a vector holds."""
    if shape.value is None:
        return (None,) * min(shape.shape[0], _HIGHEST_RANK)
    return tuple(
        None if isinstance(size, Free) and not size.is_size else size for size in shape.value.tolist()
    )


def is_square(*form: Known) -> bool:
    """Whether MatrixDiag's further inputs ask for a plain square matrix."""
    return [fact.value.item() for fact in form[:3]] in ([], [0, -1, -1])


def with_axis(shape: Described, axis: int, *sizes: Dim | None) -> Described:
    """The shape with `sizes` in place of one axis."""
    axis = range(len(shape))[axis]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _with_new_axis(shape: Described, axis: int, size: Dim | None) -> Described:
    axis = range(len(shape) + 1)[axis]
    return (*shape[:axis], size, *shape[axis:])


def _common(shapes: Sequence[Sizes | None]) -> Sizes:
    """Of shapes that must be equal, with each size from one that knows it."""
    known = [shape for shape in shapes if shape is not None]
    if not known:
        raise ValueError("no rank is known")
    sizes = []
    for candidates in zip(*known, strict=True):
        sizes.append(next((size for size in candidates if isinstance(size, int)), candidates[0]))
    return tuple(sizes)


rule(f"{UNARY} {_SHAPE_KEEPING} {_UNTRANSLATED_SHAPE_KEEPING}")(lambda x, *_: x.shape)
rule(BINARY)(lambda *operands: broadcast(*(x.shape for x in operands)))
rule("Select")(lambda condition, x, y: broadcast(x.shape, y.shape))
rule("IdentityN")(lambda *inputs: list(inputs))
rule("LowerBound UpperBound")(lambda bounds, x: x.shape)
rule("Where")(lambda x: (None, len(x.shape)))
rule("Unique")(lambda x: [(None,), x.shape])
rule("ListDiff")(lambda *_: [(None,), (None,)])
rule("BroadcastArgs")(lambda left, right: (max(left.shape[0], right.shape[0]),))
rule("LinSpace")(lambda start, stop, count: (count.value.item(),))
rule("Multinomial")(lambda logits, count: (logits.shape[0], count.value.item()))
rule("Gather ResourceGather")(lambda x, indices: indices.shape + x.shape[1:])
rule("GatherNd")(lambda x, indices: indices.shape[:-1] + x.shape[indices.shape[-1] :])
rule("ScatterNd")(lambda indices, updates, shape: described(shape))
rule("BroadcastTo")(lambda x, shape: described(shape))


@rule("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")
def segments(x: Known, ids: Known, count: Fact) -> Described:
    return (None if count.value is None else count.value.item(), *x.shape[len(ids.shape) :])


rule("Transpose")(lambda x, order: tuple(x.shape[axis] for axis in order.value))
rule("ExpandDims")(lambda x, axis: _with_new_axis(x.shape, axis.value.item(), 1))
rule("Unpack")(lambda x, *, num, axis=0: [with_axis(x.shape, axis)] * num)
rule("ArgMax ArgMin")(lambda x, axis: with_axis(x.shape, axis.value.item()))
rule("TopKV2")(lambda x, count: [sizes_of(with_axis(x.shape, -1, count.value.item()))] * 2)
rule("OneHot")(lambda x, depth, *_, axis=-1: _with_new_axis(x.shape, axis, depth.value.item()))
rule("BlockLSTM BlockLSTMV2")(lambda steps, x, cell, *_: [(*x.shape[:2], cell.shape[1])] * 7)
rule("Rank")(lambda x: Fact(shape=(), value=np.array(len(x.shape))))


@rule("Size")
def size_of(x: Known) -> Fact:
    return Fact(shape=(), value=None if x.shape is None else np.array(math.prod(x.shape)))


@rule("Shape VariableShape")
def shape_of(x: Known) -> Fact:
    if x.shape is None:
        return Fact(shape=(Free(),))
    return Fact(shape=(len(x.shape),), value=np.array(x.shape, np.int64 if is_static(x.shape) else object))


rule("ShapeN")(lambda *inputs: list(map(shape_of, inputs)))
rule("ZerosLike")(lambda x: _filled_like(x, 0))
rule("OnesLike")(lambda x: _filled_like(x, 1))


def _filled_like(x: Known, number: int) -> Fact:
    value = np.broadcast_to(x.dtype.type(number), x.shape) if is_static(x.shape) else None
    return Fact(shape=x.shape, value=value)


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def batch_norm(x: Known, scale: Known, *_: Known) -> list[Described]:
    """The result, the mean and the variance."""
    return [x.shape, scale.shape, scale.shape]


@rule("CudnnRNN")
def cudnn_rnn(x: Known, hidden: Known, *_: Known) -> list[Described]:
    """Every step's result, the last hidden state and cell, and a scratch buffer."""
    return [(*x.shape[:2], hidden.shape[2]), hidden.shape, hidden.shape, (None,)]


@rule("MatrixDiag MatrixDiagV2 MatrixDiagV3")
def diagonal_matrix(x: Known, *form: Known) -> Described | None:
    return (*x.shape, x.shape[-1]) if is_square(*form) else None


@rule("RFFT RFFT2D RFFT3D")
def real_transform(x: Known, lengths: Known) -> Described:
    *outer, length = described(lengths)
    return (*x.shape[: -len(outer) - 1], *outer, None if length is None else length // 2 + 1)


@rule("IRFFT IRFFT2D IRFFT3D")
def inverse_real_transform(x: Known, lengths: Known) -> Described:
    sizes = described(lengths)
    return (*x.shape[: -len(sizes)], *sizes)


def spectrogram_bins(window_size: int) -> int:
    """The window is padded to a power of two."""
    return (1 << (window_size - 1).bit_length()) // 2 + 1


@rule("AudioSpectrogram")
def spectrogram(audio: Known, *, window_size: int, stride: int) -> Described:
    samples, channels = audio.shape
    frames = (samples - window_size + stride) // stride
    return (channels, max(frames, 0) if isinstance(frames, int) else frames, spectrogram_bins(window_size))


@rule("Mfcc")
def mfcc(power: Known, sample_rate: Known, *, dct_coefficient_count: int = 13) -> Described:
    return (*power.shape[:2], dct_coefficient_count)


@rule("DecodeWav")
def decode_wav(contents: Known, *, desired_samples: int = -1, desired_channels: int = -1) -> list[Described]:
    """The samples, and their rate."""
    return [tuple(None if size == -1 else size for size in (desired_samples, desired_channels)), ()]


@rule("Tile")
def tile(x: Known, counts: Known) -> Described:
    axes = zip(x.shape, described(counts), strict=True)
    return tuple(None if count is None else size * count for size, count in axes)


@rule("Reshape")
def reshape(x: Known, shape: Known) -> Described:
    sizes = described(shape)
    if -1 not in sizes:
        return sizes
    axis = sizes.index(-1)
    return with_axis(sizes, axis, _leftover(x.shape, with_axis(sizes, axis)))


def _leftover(whole: Sizes | None, taken: Described) -> Dim | None:
    """The size that a -1 stands for, beside the sizes `taken`."""
    if whole is None or None in taken:
        return None
    left = list(whole)
    if 0 in taken:  # TensorFlow then goes by the other sizes
        left = [size for size in left if size != 0]
    divisor = 1
    for size in taken:
        if isinstance(size, Free):
            if size not in left:
                return None
            left.remove(size)
        elif size:
            divisor *= size
    count = math.prod(size for size in left if isinstance(size, int))
    if count % divisor:
        return None
    leftover: Dim = count // divisor
    for size in left:
        if isinstance(size, Free):
            leftover = size * leftover
    return leftover


@rule("Pack")
def pack(*parts: Known, axis: int = 0) -> Described:
    return _with_new_axis(_common([x.shape for x in parts]), axis, len(parts))


@rule("ConcatV2")
def concatenate(*operands: Known) -> Described:
    shapes, axis = [x.shape for x in operands[:-1]], operands[-1].value.item()
    total = sum(Free() if shape is None else shape[axis] for shape in shapes)
    return with_axis(_common(shapes), axis, total)


rule("Concat")(lambda axis, *parts: concatenate(*parts, axis))


@rule("Squeeze")
def squeeze(x: Known, *, squeeze_dims: Sequence[int] = ()) -> Described | None:
    if not squeeze_dims:
        return tuple(size for size in x.shape if size != 1) if is_static(x.shape) else None
    gone = {axis % len(x.shape) for axis in squeeze_dims}
    return tuple(size for axis, size in enumerate(x.shape) if axis not in gone)


@rule("Split")
def split(axis: Known, x: Known, *, num_split: int) -> list[Described]:
    along = axis.value.item()
    return [with_axis(x.shape, along, x.shape[along] // num_split)] * num_split


@rule("SplitV")
def split_by_sizes(x: Known, sizes: Known, axis: Known) -> list[Described]:
    along, lengths = axis.value.item(), described(sizes)
    given = [length for length in lengths if isinstance(length, int) and length != -1]
    is_rest_known = len(given) == len(lengths) - 1 and isinstance(x.shape[along], int)
    rest = x.shape[along] - sum(given) if is_rest_known else None
    return [with_axis(x.shape, along, rest if length == -1 else length) for length in lengths]


@rule("Sum Mean Max Min Prod All Any EuclideanNorm")
def reduce(x: Known, axes: Known, *, keep_dims: bool = False) -> Described:
    if keep_dims and not axes.is_constant:
        return (None,) * len(x.shape)
    reduced = {axis % len(x.shape) for axis in axes.value.flat}
    if keep_dims:
        return tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape))
    return tuple(size for axis, size in enumerate(x.shape) if axis not in reduced)


@rule("GatherV2")
def gather(x: Known, indices: Known, axis: Known, *, batch_dims: int = 0) -> Described:
    return with_axis(x.shape, axis.value.item(), *indices.shape[batch_dims:])


@rule("Slice")
def slice_(x: Known, begin: Known, size: Known) -> Described:
    counts = described(size)
    sizes = []
    for whole, start, count in zip(x.shape or (None,) * len(counts), described(begin), counts, strict=True):
        if count == -1:  # which takes the rest
            count = None if whole is None or start is None else whole - start
        sizes.append(count)
    return tuple(sizes)


@rule("StridedSlice")
def strided_slice(x: Known, begin: Known, end: Known, strides: Known, *, attrs: Attributes) -> Described:
    sizes: list[Dim | None] = []
    for cut in cuts(len(x.shape), begin.shape[0], attrs):
        if cut.axis is None:
            sizes.append(1)
        elif not cut.shrinks:
            part = python_slice(cut, begin.value, end.value, strides.value)
            sizes.append(_sliced_size(x.shape[cut.axis], part))
    return tuple(sizes)


def _sliced_size(whole: Dim, part: slice) -> Dim | None:
    is_all_forwards = part.start in (None, 0) and part.stop in (None, whole) and part.step in (None, 1)
    if is_all_forwards or part == slice(None, None, -1):
        return whole
    if any(isinstance(number, Free) for number in (whole, part.start, part.stop, part.step)):
        return None
    return len(range(cast(int, whole))[part])


@rule("Pad PadV2 MirrorPad")
def pad(x: Known, pads: Known, *_: Known) -> Described:
    if pads.value is None:
        return (None,) * len(x.shape)
    return tuple(size + sum(padding) for size, padding in zip(x.shape, pads.value.tolist(), strict=True))


@rule("Range")
def range_(start: Known, limit: Known, step: Known) -> Described:
    if start.is_constant and limit.is_constant and step.is_constant:
        return (range_length(start.value, limit.value, step.value),)
    counts_from_zero = start.is_constant and step.is_constant and (start.value, step.value) == (0, 1)
    length = None if limit.value is None else limit.value.item()
    return (length if counts_from_zero and isinstance(length, Free) and length.is_size else None,)


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def batched_product(a: Known, b: Known, *_: Known, attrs: Attributes) -> Described:
    rows = a.shape[-1 if attrs.get("transpose_a") or attrs.get("adj_x") else -2]
    columns = b.shape[-2 if attrs.get("transpose_b") or attrs.get("adj_y") else -1]
    return (*broadcast(a.shape[:-2], b.shape[:-2]), rows, columns)


@rule("MatMul")
def matrix_product(a: Known, b: Known, *_: Known, attrs: Attributes) -> Described:
    matrices = [x if x.shape else Fact(x.dtype, (Free(), Free())) for x in (a, b)]
    return batched_product(*matrices, attrs=attrs)


@rule("Einsum")
def einsum(*operands: Known, equation: str) -> Described:
    terms, result = einsum_terms(equation, [len(x.shape) for x in operands])
    sizes: list[Dim] = []
    for letter in result:
        having = [
            (x.shape[term.index(letter)],) for term, x in zip(terms, operands, strict=True) if letter in term
        ]
        sizes += broadcast(*having)
    return tuple(sizes)


@rule("IteratorGetNext IteratorGetNextSync")
def next_element(iterator: Known, *, output_shapes: Sequence[Shape]) -> list[Described | None]:
    return [shape.sizes for shape in output_shapes]


@rule("EnsureShape")
def ensure_shape(x: Fact, *, shape: Shape) -> Fact:
    return replace(x, shape=_common([x.shape, sizes_of(shape.sizes)])) if shape.sizes else x
