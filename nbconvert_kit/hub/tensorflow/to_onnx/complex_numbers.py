"""Complex arithmetic on pairs of real tensors, since no target has complex numbers.

The kernels here take and give complex Tensors, whose `form` holds the two parts.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.hub.tensorflow.analysis.facts import Fact, Table, is_static
from nbconvert_kit.hub.tensorflow.dtypes import DType
from nbconvert_kit.hub.tensorflow.graph import COPIES, IFS, WHILES, Attributes, Op
from nbconvert_kit.hub.tensorflow.to_onnx.elementwise import Formula, atan2
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import Laid, Parts, Result, Tensor, constant, kernel
from nbconvert_kit.hub.tensorflow.to_onnx.widening import apply_kernel

Pair = tuple[str, str]
"""The ONNX tensors of a real and an imaginary part, in TensorFlow's layout."""

complex_kernel = Table()

_LINEAR = """Add AddV2 AddN Sub Neg BiasAdd Sum Mean Cumsum Select SelectV2 ZerosLike Fill Reshape Squeeze
ExpandDims Transpose BroadcastTo Tile Concat ConcatV2 Pack Unpack Split SplitV Pad PadV2 MirrorPad Slice
StridedSlice ReverseV2 Roll Gather GatherV2 GatherNd ScatterNd TensorScatterUpdate TensorScatterAdd
UnsortedSegmentSum"""
"""These treat each part by itself, as they would a real tensor."""
_HANDING_ON = COPIES | IFS | WHILES | {"IdentityN"}


def is_complex(fact: Fact) -> bool:
    return fact.dtype is not None and fact.dtype.kind == "c"


def apply_complex_kernel(builder: Emitter, op: Op, inputs: Sequence[Tensor]) -> list[Result]:
    """For an operator that takes or gives complex numbers."""
    if op.kind in complex_kernel:
        results = complex_kernel.apply(op.kind, [builder, *inputs], op.attrs)
        return results if isinstance(results, list) else [results]
    if op.kind in _HANDING_ON:
        return apply_kernel(builder, op, inputs)
    raise UnsupportedError("works on complex numbers")


def part_type(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def parts(x: Tensor) -> Parts:
    if x.fact.is_constant:
        return Parts(constant(np.array(x.value.real)), constant(np.array(x.value.imag)))
    if not isinstance(x.form, Parts):
        raise UnsupportedError("reads a complex input. Only real ones can be converted")
    return x.form


def pair_of(builder: Emitter, x: Tensor) -> Pair:
    real, imaginary = parts(x)
    return builder.operand(real), builder.operand(imaginary)


def joined(builder: Emitter, real: Result, imaginary: Result, fact: Fact | None = None) -> Tensor:
    """The complex tensor of which `fact` is known: by default, the operator's first output."""
    fact = fact or builder.results[0]
    part_fact = _part_fact(fact)
    return Tensor(
        fact, "", form=Parts(_as_part(builder, real, part_fact), _as_part(builder, imaginary, part_fact))
    )


def _part_fact(fact: Fact) -> Fact:
    return Fact(part_type(fact.dtype), fact.shape) if fact.dtype is not None and is_complex(fact) else fact


def _as_part(builder: Emitter, result: Result, fact: Fact) -> Tensor:
    if isinstance(result, Tensor):
        result = Laid(builder.held(result), result.permutation)
    name, permutation = result if isinstance(result, Laid) else (result, None)
    part = Tensor(fact, name, permutation)
    builder.note_sizes(part)
    return part


def _real_results(builder: Emitter, inputs: Sequence[Tensor], attrs: Attributes) -> list[Result]:
    """What the operator's own kernel makes of real inputs."""
    facts = builder.results
    builder.results = [_part_fact(fact) for fact in facts]
    results = apply_kernel(builder, replace(builder.place.op, attrs=attrs), inputs)
    builder.results = facts
    return results


def _with_part(inputs: Sequence[Tensor], index: int) -> list[Tensor]:
    return [parts(x)[index] if is_complex(x.fact) else x for x in inputs]


@complex_kernel(_LINEAR)
def each_part(builder: Emitter, *inputs: Tensor, attrs: Attributes) -> list[Result]:
    reals, imaginaries = (_real_results(builder, _with_part(inputs, index), attrs) for index in (0, 1))
    return [joined(builder, *output) for output in zip(reals, imaginaries, builder.results, strict=True)]


@complex_kernel("Shape ShapeN Size Rank")
def measure(builder: Emitter, *inputs: Tensor, attrs: Attributes) -> list[Result]:
    return _real_results(builder, _with_part(inputs, 0), attrs)


@complex_kernel("Complex")
def from_parts(builder: Emitter, real: Tensor, imaginary: Tensor) -> Tensor:
    """The two may broadcast, and each part must have the whole shape."""
    shape = builder.results[0].shape

    def whole(part: Tensor) -> Result:
        if shape is not None and part.fact.shape == shape:
            return part
        if is_static(shape):
            return builder.add("Expand", part, list(shape or ()))
        return builder.add("Expand", part, builder.add("Shape", builder.add("Add", real, imaginary)))

    return joined(builder, whole(real), whole(imaginary))


@complex_kernel("Cast")
def cast(builder: Emitter, x: Tensor) -> Result:
    dtype = builder.result.dtype
    if dtype.kind != "c":
        if dtype.kind == "b":
            raise UnsupportedError("makes truth values of complex numbers")
        return builder.operand(builder.cast(parts(x).real, dtype))
    if is_complex(x.fact):
        real, imaginary = (builder.operand(builder.cast(part, part_type(dtype))) for part in parts(x))
        return joined(builder, real, imaginary)
    real = builder.operand(builder.cast(x, part_type(dtype)))
    return joined(builder, real, builder.full(builder.shape_of(real), np.zeros((), part_type(dtype))))


complex_kernel("Real")(lambda builder, x: builder.add("Identity", parts(x).real))
complex_kernel("Imag")(lambda builder, x: builder.add("Identity", parts(x).imaginary))


def _formula(kinds: str, compute: Callable[..., Pair | str]) -> None:
    """Enter a kernel that is `compute(f, *pairs)`, which gives a pair or a real tensor."""

    @complex_kernel(kinds)
    def translate(builder: Emitter, *inputs: Tensor) -> Result:
        result = compute(Formula(builder, part_type(inputs[0].dtype)), *(pair_of(builder, x) for x in inputs))
        return result if isinstance(result, str) else joined(builder, *result)


def _product(f: Formula, z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    return f.Sub(f.Mul(a, c), f.Mul(b, d)), f.Add(f.Mul(a, d), f.Mul(b, c))


def _conjugate(f: Formula, z: Pair) -> Pair:
    return z[0], f.Neg(z[1])


def _squared_magnitude(f: Formula, z: Pair) -> str:
    a, b = z
    return f.Add(f.Mul(a, a), f.Mul(b, b))


def _magnitude(f: Formula, z: Pair) -> str:
    return f.Sqrt(_squared_magnitude(f, z))


def _angle(f: Formula, z: Pair) -> str:
    return atan2(f, z[1], z[0])


def _quotient(f: Formula, z: Pair, w: Pair) -> Pair:
    a, b = _product(f, z, _conjugate(f, w))
    divisor = _squared_magnitude(f, w)
    return f.Div(a, divisor), f.Div(b, divisor)


def _reciprocal(f: Formula, z: Pair) -> Pair:
    divisor = _squared_magnitude(f, z)
    return f.Div(z[0], divisor), f.Div(f.Neg(z[1]), divisor)


def _from_polar(f: Formula, magnitude: str, angle: str) -> Pair:
    return f.Mul(magnitude, f.Cos(angle)), f.Mul(magnitude, f.Sin(angle))


_formula("Mul", _product)
_formula("Div RealDiv", _quotient)
_formula("Reciprocal Inv", _reciprocal)
_formula("Square", lambda f, z: _product(f, z, z))
_formula("Conj", _conjugate)
_formula("ComplexAbs", _magnitude)
_formula("Angle", _angle)
_formula("Exp", lambda f, z: _from_polar(f, f.Exp(z[0]), z[1]))
_formula("Log", lambda f, z: (f.Log(_magnitude(f, z)), _angle(f, z)))
_formula("Sqrt", lambda f, z: _from_polar(f, f.Sqrt(_magnitude(f, z)), f.Mul(_angle(f, z), 0.5)))


@complex_kernel("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def matmul(builder: Emitter, left: Tensor, right: Tensor, *, attrs: Attributes) -> Tensor:
    """An adjoint is conjugated as well as transposed."""
    f = Formula(builder, part_type(left.dtype))

    def times(x: Tensor, y: Tensor, *, is_negated: bool = False) -> str:
        product = kernel.apply("MatMul", [builder, x, y], attrs)
        return f.Neg(product) if is_negated else product

    (a, b), (c, d) = parts(left), parts(right)
    negates_b, negates_d = bool(attrs.get("adj_x")), bool(attrs.get("adj_y"))
    real = f.Sub(times(a, c), times(b, d, is_negated=negates_b != negates_d))
    imaginary = f.Add(times(a, d, is_negated=negates_d), times(b, c, is_negated=negates_b))
    return joined(builder, real, imaginary)
